"""What a solve returns."""

import collections
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax._src.records import Saved
from accgraal_jax._src.termination.status import Status, describe

HISTORY_LIMIT = 10**7


class Step(enum.IntEnum):
    """The values of `History.kind`."""

    NONE = 0  # the start, and entries after the last step
    ACCELERATED = 1  # Accelerated GRAAL
    QUASI_NEWTON = 2
    HESSIAN = 3  # a look at the Hessian, which leaves x where it is
    NEWTON = 4  # the termination test, with its Newton step


class History(Saved):
    """One entry per step, from step 0 at x0. Entries after the last step are NaN or zero.

    Attributes:
        value: The best value so far.
        grad_norm: The 2-norm of its gradient, or with a penalty of a subgradient.
        step_size: η, or the largest t in the next quasi-Newton step x̄ - t·Mḡ.
        curvature: Λ, the estimate of 1/L along the step.
        restart: Whether the next step carries no momentum.
        kind: A `Step` value.
    """

    value: Array
    grad_norm: Array
    step_size: Array
    curvature: Array
    restart: Array
    kind: Array

    @classmethod
    def blank(cls, max_steps: int, dtype: Any) -> History:
        nans = jnp.full(max_steps + 1, jnp.nan, dtype)
        floats = dict.fromkeys(("value", "grad_norm", "step_size", "curvature"), nans)
        return cls(**floats, restart=nans > 0, kind=jnp.zeros_like(nans, jnp.int8))


class Solution(Saved):
    """The result of `minimize`. From `vmap` or `sweep`, each field has a leading axis of lanes.

    Attributes:
        x: The best finite point seen, in the structure of x0.
        value: The objective there, with any penalty.
        grad: The gradient of `fun` there, without the penalty.
        aux: What `fun` returned beside its value there, with `has_aux=True`.
        status: A `Status` value.
        error: The estimated relative error in x, in `tol`'s terms, at the last termination test.
            Infinite if there was none, as with `gtol` alone.
        unique: False if that test found f flat at x in some direction, to the dtype's precision.
        num_steps: Steps taken in this call.
        num_evals: Evaluations of `fun` and its gradient in this call.
        num_hvps: Hessian-vector products and backward passes made beside those evaluations.
        state: Pass it as `state=` to continue. None from `sweep`.
        history: A `History`, with `history=True`.
    """

    x: Any
    value: Array
    grad: Any
    aux: Any
    status: Array
    error: Array
    unique: Array
    num_steps: Array
    num_evals: Array
    num_hvps: Array
    state: Any
    history: History | None

    @property
    def success(self) -> Array:
        """Whether x is within about `tol` of a minimiser, or the gradient within `gtol`."""
        return self.status <= int(Status.SMALL_GRADIENT)

    @property
    def message(self) -> str:
        """What the status means and what to do next; for a batch, how many lanes have each."""
        nan_gradient = np.isfinite(np.asarray(self.value)) & (self.status == int(Status.BAD_START))
        lanes = zip(*(np.ravel(a).tolist() for a in (self.status, self.unique, nan_gradient)))
        counts = sorted(collections.Counter(lanes).items())
        if np.ndim(self.status) == 0:
            return describe(*counts[0][0])
        return "\n".join(f"{count} × {describe(*lane)}" for lane, count in counts)

    def __repr__(self) -> str:
        concrete = isinstance(self.status, jax.Array | np.ndarray) and not isinstance(
            self.status, jax.core.Tracer
        )
        fields = {"status": self.message if concrete else self.status}
        names = "x", "value", "error", "num_steps", "num_evals", "num_hvps"
        fields |= {name: getattr(self, name) for name in names}
        with np.printoptions(threshold=12, edgeitems=3, precision=6):
            lines = [
                f"{name:>11}: {value}".replace("\n", "\n" + " " * 13)
                for name, value in fields.items()
            ]
        return "\n".join(["Solution", *lines])
