"""From the error estimate at a point to a status."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.states import Patience
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination import recession
from accgraal_jax._src.termination.estimate import Estimate, estimate
from accgraal_jax._src.termination.status import RUNNING, Status
from accgraal_jax._src.vectors import Vector


class Curvature(NamedTuple):
    """The Hessian at a point."""

    H: Operator
    diagonal: Vector
    scaling: Vector  # Jacobi's
    preconditioner: Metric


class Decision(NamedTuple):
    status: Array
    estimate: Estimate
    patience: Patience
    evaluations: Array


def decide(
    problem: Problem,
    start: Point,
    point: Point,
    curvature: Curvature,
    tol: Array,
    patience: Patience,
    fell: Array,
) -> Decision:
    """`fell` says whether the steps since the last call made progress of their own."""
    H, D, u, preconditioner = curvature
    eps = c.eps(tol.dtype)
    # A warm start may lie in a tail already, and then zero is the better place to look back to.
    moved, size = vectors.sums(lambda x, x0: (abs(x - x0), abs(x)), point.x, start.x)
    origin = jax.tree.map(lambda x0: jnp.where(c.NOISE_MARGIN * moved < size, 0, x0), start.x)
    travel = vectors.sub(point.x, origin)
    found = estimate(problem, point, H, u, preconditioner, travel, tol, patience.age)

    progress = fell | (found.error < patience.error / 2)
    idle = jnp.where(found.steady, c.IDLE_AT_NOISE, c.IDLE_IN_MOTION).astype(jnp.int32)
    patience = patience.replace(
        idle=jnp.where(progress, 0, patience.idle + idle),
        error=jnp.where(progress, found.error, patience.error),
    )
    stalled = patience.idle >= c.PATIENCE
    # A Hessian that keeps changing while x gets nowhere is itself noise, as at the bottom of x⁴.
    converged = (found.error <= tol) & (found.steady | stalled)
    converged |= stalled & _is_zero(point, found, start.x, D)

    def recedes(travel: Array, flat_part: Array, D: Array, g0: Array) -> Array:
        collapsed = D * abs(travel) <= jnp.where(stalled, c.COLLAPSE * eps, 0) * abs(g0)
        return jnp.where(collapsed, travel, flat_part)

    v = jax.tree.map(recedes, travel, found.flat_part, D, start.grad)
    doubtful = jnp.where(converged, found.flat, stalled)
    in_tail, evaluations = recession.is_in_a_tail(problem, point, origin, v, u, doubtful)
    unbounded = doubtful & recession.is_unbounded(start, point, found.flat_part, D)

    status = jnp.where(converged, Status.SUCCESS, jnp.where(stalled, Status.STALLED, RUNNING))
    status = jnp.where(in_tail | unbounded, Status.NO_MINIMISER, status)
    return Decision(status.astype(jnp.int32), found, patience, evaluations + 1)


def _is_zero(point: Point, found: Estimate, x0: Vector, D: Vector) -> Array:
    """No error is small relative to x = 0. There, x need only be lost in the gradient's noise."""

    def terms(x: Array, end: Array, x0: Array, D: Array) -> tuple[Array, Array]:
        return D * x * x + D * end * end, D * x0 * x0

    size, start_size = vectors.sums(terms, point.x, found.end.x, x0, D)
    limit = (c.ZERO_ROUNDINGS * c.eps(size.dtype)) ** 2 * jnp.maximum(abs(point.value), start_size)
    lost = size <= jnp.minimum(limit, (c.NOISE_MARGIN * found.noise) ** 2)
    return lost & found.steady & jnp.isfinite(found.error)
