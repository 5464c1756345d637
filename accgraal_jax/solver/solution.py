"""What a solve returns."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax.records import Record
from accgraal_jax.solver.status import Status

HISTORY_LIMIT = 10**7


class History(Record):
    """One entry per step, from step 0 at x0. Entries after the last step are NaN or False.

    Attributes:
        value: The best value so far.
        grad_norm: The 2-norm of its gradient, or of its prox-gradient residual.
        step_size: η, or the factor t of the next move x̄ - t·Mḡ where that restarts.
        curvature: Λ, the estimate of 1/L along the last move, in the metric's diagonal.
        restart: Whether the next query opens an epoch.
    """

    value: Array
    grad_norm: Array
    step_size: Array
    curvature: Array
    restart: Array

    @classmethod
    def blank(cls, max_steps: int, dtype: Any) -> "History":
        nans = jnp.full(max_steps + 1, jnp.nan, dtype)
        return cls(value=nans, grad_norm=nans, step_size=nans, curvature=nans, restart=nans > 0)


class Solution(Record):
    """The result of `minimize`. From `vmap` or `sweep`, each field has a leading axis of lanes.

    Attributes:
        x: The best finite point seen, in the structure of x0.
        value: The objective there, with any penalty.
        grad: The gradient of `fun` there, without the penalty.
        aux: What `fun` returned beside its value there, with `has_aux=True`.
        status: A `Status` value.
        num_steps: Steps taken in this call.
        num_evals: Evaluations of `fun` and its gradient in this call.
        num_hvps: Hessian-vector products that surveys made beside those evaluations.
        state: Pass it as `state=` to continue. None from `sweep`.
        history: A `History`, with `history=True`.
    """

    x: Any
    value: Array
    grad: Any
    aux: Any
    status: Array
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
        if np.ndim(self.status) == 0:
            status = Status(int(self.status))
            return f"{status.name}: {status.message}"
        counts = collections.Counter(np.asarray(self.status).ravel().tolist())
        lanes = [(Status(code), count) for code, count in sorted(counts.items())]
        return "\n".join(f"{count} × {status.name}: {status.message}" for status, count in lanes)

    def __repr__(self) -> str:
        concrete = isinstance(self.status, jax.Array | np.ndarray) and not isinstance(
            self.status, jax.core.Tracer
        )
        fields = {"status": self.message if concrete else self.status}
        fields |= {name: getattr(self, name) for name in ("x", "value", "num_steps", "num_evals")}
        with np.printoptions(threshold=12, edgeitems=3, precision=6):
            lines = [
                f"{name:>11}: {value}".replace("\n", "\n" + " " * 13)
                for name, value in fields.items()
            ]
        return "\n".join(["Solution", *lines])
