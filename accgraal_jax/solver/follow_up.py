"""The Newton steps that follow a Hessian survey, as a verdict that needs no second Hessian."""

import jax.numpy as jnp
from jax import Array

from accgraal_jax.method.segment import Segment
from accgraal_jax.records import Record
from accgraal_jax.solver.survey import PERSISTENCE
from accgraal_jax.vectors import Vector

_MOST_STALENESS = 50


class FollowUp(Record):
    """While f bends about as the surveyed Hessian says, each step measures the error before it."""

    staleness: Array  # how many times too short the next step may be; 0 with no follow-up
    borrowed: Vector  # see `Gauge`

    @classmethod
    def start(cls, wanted: Array, distance: Array, borrowed: Vector) -> "FollowUp":
        """From a Hessian whose Newton step is this long, relative to x."""
        return cls(staleness=_unless_spent(wanted, 1 + 10 * distance), borrowed=borrowed)

    @property
    def is_open(self) -> Array:
        return self.staleness > 0

    def observe(
        self, seen: Segment, size: Array, promise: Array, tol: Array
    ) -> tuple["FollowUp", Array]:
        """Take in a step of this relative size. Also returns whether it confirms convergence.

        `promise` is ⟨ḡ, Mḡ⟩ if the step was all or part of a Newton step, else 0.
        """
        curvature = seen.bend / -seen.slope  # f's over the metric's
        holds = self.is_open & (promise > 0) & (seen.slope < 0) & (curvature > 0)
        error = self.staleness * size * (promise / -seen.slope)
        confirmed = holds & (curvature >= PERSISTENCE) & (error <= tol)
        # Where f fades like a power or an exponential, the k-th step is about k times too short.
        staleness = (self.staleness + 1) * jnp.maximum(curvature, 1 / curvature)
        return self.replace(staleness=_unless_spent(holds, staleness)), confirmed


def _unless_spent(wanted: Array, staleness: Array) -> Array:
    return jnp.where(wanted & (staleness <= _MOST_STALENESS), staleness, 0)
