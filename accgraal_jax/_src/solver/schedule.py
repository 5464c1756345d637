"""What the outer loop carries, and when a round of steps ends."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.newton.hessian import PROBES, Probed
from accgraal_jax._src.solver.refresh import Refresher
from accgraal_jax._src.solver.steps import Walk
from accgraal_jax._src.states import Patience
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector

# In units of the Hessian's cost:
_FIRST_WAIT, _WAIT = 0.25, 0.6  # the steps that come before it is formed, and formed again
_WORTHWHILE = 1.5  # and those that would be needed without it
_WITH_TEST = 1.5  # times the solve alone, if there is no Hessian


class Run(NamedTuple):
    walk: Walk
    status: Array
    error: Array
    unique: Array
    patience: Patience
    diagonal: Vector  # of the Hessian, at the last look
    scaling: Vector  # Jacobi's, then
    probed: Probed | None  # kept only on a path, where the next look may follow from it
    energy: Array  # Σ Hᵢᵢxᵢ² then: the size of the terms that may cancel in f
    value: Array  # F then
    residual: Array  # and the safeguard's record
    opened: Array  # the step at which this round began
    earliest: Array  # and before which it may not end
    hessian_step: Array  # and at which the Hessian was last formed
    hessian_residual: Array  # the safeguard's record then
    fell: Array  # whether the last round made progress
    awaits_test: Array
    skips: Array  # whether this round takes no steps
    skipped: Array  # the rounds that took none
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
    gtol: Array | None

    @property
    def is_newton(self) -> bool:
        """Whether every round starts from the inverse Hessian."""
        return self.refresher.feeds and self.refresher.is_exact

    @property
    def first_short(self) -> Array | float:
        if self.tol is None:
            return 0.0
        if self.is_newton:
            return c.SHORT_BEFORE_NEWTON * self.tol**0.5
        return c.SHORT_BEFORE_KRYLOV * self.tol**0.5 if self.refresher.has_metric else self.tol

    def wants_hessian(self, run: Run, walk: Walk) -> Array:
        """Whether the steps since the last one have cost as much, or at their rate will."""
        cost, steps = min(self.refresher.cost, 2.0**30), walk.steps - run.hessian_step
        if self.refresher.is_exact:
            return steps >= int(_WAIT * cost) + 2
        cost, residual, dtype = cost + PROBES, run.hessian_residual, walk.fall.dtype
        if self.tol is not None:
            needed = -_WITH_TEST * jnp.log(self.tol)
        else:
            needed = jnp.log(
                residual / jnp.maximum(jnp.asarray(self.gtol), c.eps(dtype) * residual)
            )
        gained = jnp.log(residual / walk.state.safeguard.record)
        waited = steps >= jnp.where(run.hessian_step == 0, _FIRST_WAIT * cost, _WAIT * cost)
        slow = steps.astype(dtype) * needed >= _WORTHWHILE * cost * gained
        return (waited & slow) | (steps >= cost)

    def is_short(self, run: Run, walk: Walk) -> Array:
        """Whether the last step of this round's `walk` suggests that the test may pass."""
        age = run.patience.age + walk.steps
        steps_long = 1 if self.is_newton else 1 + age // c.STEPS_PER_LENGTH
        relative = run.short / jnp.asarray(steps_long).astype(run.short.dtype)
        relative = jnp.maximum(jnp.where(walk.fall > 0, relative, 0), 2 * c.eps(relative.dtype))
        floor = 0.0 if self.tol is None else self.tol**2 * vectors.norm1(self.refresher.problem.x0)
        short = walk.s_norm <= relative * (walk.x_norm + floor)
        if self.tol is not None and walk.state.metric is not None:
            short |= abs(walk.slope) < c.NO_GAIN * c.eps(relative.dtype) * walk.fall
        return short & (walk.steps > run.earliest)

    def is_over(self, run: Run, walk: Walk) -> Array:
        end = run.opened + jnp.maximum(c.SHORTEST_ROUND, (run.patience.age + run.opened) // 2)
        due = walk.steps >= end
        if self.refresher.feeds:  # but until x has moved, a new Hessian would be the old one
            due |= (walk.fall > 0) & self.wants_hessian(run, walk)
        return run.skips | self.is_short(run, walk) | (due & (walk.steps >= run.earliest))
