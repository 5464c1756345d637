"""What the outer loop carries, and when a round of steps ends."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.solver.refresh import Refresher
from accgraal_jax._src.solver.steps import Walk
from accgraal_jax._src.states import Patience
from accgraal_jax._src.termination.constants import eps
from accgraal_jax._src.vectors import Vector

SHORTEST_ROUND = 64  # steps, unless Hessians come sooner; later rounds are half the run
_HESSIAN_SHARE = 0.6  # of its cost, that the steps must have reached before it is formed


class Run(NamedTuple):
    walk: Walk
    status: Array
    error: Array
    unique: Array
    patience: Patience
    diagonal: Vector  # of the Hessian, at the last look
    scaling: Vector  # Jacobi's, then
    energy: Array  # Σ Hᵢᵢxᵢ² then: the size of the terms that may cancel in f
    value: Array  # F then
    residual: Array  # and the safeguard's record
    opened: Array  # the step at which this round began
    earliest: Array  # and before which it may not end
    hessian_step: Array  # and at which the Hessian was last formed
    fell: Array  # whether the last round made progress
    awaits_test: Array
    skips: Array  # whether this round takes no steps
    short: Array  # the relative length of a step that calls for the termination test
    extra_evals: Array  # beyond one a step
    products: Array

    @property
    def age(self) -> Array:
        """Steps, over all calls."""
        return jnp.minimum(self.patience.age + self.walk.steps, 2**26)


@dataclass(frozen=True)
class Schedule:
    refresher: Refresher
    tol: Array | None

    @property
    def is_newton(self) -> bool:
        """Whether every round starts from the inverse Hessian."""
        return self.refresher.feeds and self.refresher.is_exact

    @property
    def first_short(self) -> Array | float:
        if self.tol is None:
            return 0.0
        if self.is_newton:
            return self.tol**0.5 / 2  # the test's own Newton step then squares the error
        # A test without the matrix is dear, so it is made when it is likely to pass.
        return self.tol**0.5 / 100 if self.refresher.has_metric else self.tol

    def can_afford_hessian(self, run: Run) -> Array:
        return run.walk.steps - run.hessian_step >= self._hessian_interval

    def is_short(self, run: Run, walk: Walk) -> Array:
        """Whether the last step of this round's `walk` suggests that the test may pass."""
        # Without the Hessian, the error is more steps long the more steps the run has taken.
        steps_long = 1 if self.is_newton else 1 + (run.patience.age + walk.steps) // 4
        relative = run.short / jnp.asarray(steps_long).astype(run.short.dtype)
        relative = jnp.maximum(jnp.where(walk.fall > 0, relative, 0), 2 * eps(relative.dtype))
        floor = 0.0 if self.tol is None else self.tol**2 * vectors.norm1(self.refresher.problem.x0)
        short = walk.s_norm <= relative * (walk.x_norm + floor)
        if self.tol is not None and walk.state.metric is not None:
            # A step along a flat direction is long, but gains nothing.
            short |= abs(walk.slope) < eps(relative.dtype) / 16 * walk.fall
        return short & (walk.steps > run.earliest)

    def is_over(self, run: Run, walk: Walk) -> Array:
        end = run.opened + jnp.maximum(SHORTEST_ROUND, (run.patience.age + run.opened) // 2)
        if self.refresher.feeds:  # but until x has moved, a new Hessian would be the old one
            due = jnp.minimum(end, run.hessian_step + self._hessian_interval + 2)
            end = jnp.where(walk.fall > 0, due, end)
        return run.skips | self.is_short(run, walk) | (walk.steps >= jnp.maximum(end, run.earliest))

    @property
    def _hessian_interval(self) -> int:
        return int(_HESSIAN_SHARE * min(self.refresher.cost, 2**30))
