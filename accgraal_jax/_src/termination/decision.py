"""From the error estimate at a point to a status."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.hessian import Curvature
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.states import Patience
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination import degeneracy, noise, recession
from accgraal_jax._src.termination.estimate import Estimate, estimate
from accgraal_jax._src.termination.status import RUNNING, Status
from accgraal_jax._src.termination.unbounded import is_unbounded
from accgraal_jax._src.vectors import Vector


class Decision(NamedTuple):
    status: Array
    estimate: Estimate
    patience: Patience
    evaluations: Array
    products: Array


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
    H, D, u, preconditioner, _ = curvature
    # Rounding may be what has stopped progress, and a mean has less of it.
    tested, samples = noise.averaged(problem, point, patience.idle >= c.IDLE_AT_NOISE, patience.age)
    found = estimate(problem, tested, H, u, preconditioner, tol, patience.age, samples > 0)

    progress = fell | (found.error < c.PROGRESS * patience.error)
    still = found.steady & jnp.isfinite(found.error)
    idle = jnp.where(still, c.IDLE_AT_NOISE, c.IDLE_IN_MOTION).astype(jnp.int32)
    patience = patience.replace(
        idle=jnp.where(progress, 0, patience.idle + idle),
        error=jnp.where(progress, found.error, patience.error),
    )
    stalled = patience.idle >= c.PATIENCE
    converged = (found.error <= tol) & found.steady
    # Where rounding stops progress, the step need only be short beside the whole of x. A Hessian
    # that keeps changing while x gets nowhere is itself noise, as at the bottom of x⁴.
    short = (found.step <= tol) & (found.steady | stalled)
    converged |= ~progress & (short | _is_zero(point, found, start.x, D))
    found = degeneracy.free_barely_held(problem, H, found, converged, patience.age)

    # Collapsed entries are a sign of a tail. Without them, the run must have come to its end.
    collapsed = recession.has_collapsed(start, point, D) & (converged | ~fell | ~found.steady)
    doubtful = collapsed | stalled | (converged & found.faint)
    # A start high on exponentials collapses too, so the search is kept cheap while x moves.
    ended = converged | stalled
    budget = jnp.where(ended, c.budget(patience.age), found.products)
    # A step that leaves the Hessian as it was is not down a tail.
    step = vectors.scale((~found.steady).astype(tol.dtype), vectors.sub(found.end.x, point.x))
    tail = recession.search(
        problem, start, point, step, curvature, doubtful, ended, budget, 16 * patience.age
    )

    at_rest = converged | (found.flat & ~fell)
    hidden = c.MOST_NOISE * c.flat_curvature(tol.dtype, problem.has_hessian)
    endless = c.ENDLESS[jnp.finfo(tol.dtype).bits] * found.flat.astype(tol.dtype)
    faintest = jnp.where(at_rest, hidden, endless)
    unbounded, looks = is_unbounded(problem, start, found, D, faintest)

    status = jnp.where(converged, Status.SUCCESS, jnp.where(stalled, Status.STALLED, RUNNING))
    status = jnp.where(tail.found | unbounded, Status.NO_MINIMISER, status)
    evaluations = tail.evaluations + found.evaluations + samples + looks
    products = found.products + tail.products
    return Decision(status.astype(jnp.int32), found, patience, evaluations, products)


def _is_zero(point: Point, found: Estimate, x0: Vector, D: Vector) -> Array:
    """No error is small relative to x = 0. There, x need only be lost in the gradient's noise."""

    def terms(x: Array, end: Array, x0: Array, D: Array) -> tuple[Array, Array]:
        return D * x * x + D * end * end, D * x0 * x0

    size, start_size = vectors.sums(terms, point.x, found.end.x, x0, D)
    limit = (c.ZERO_ROUNDINGS * c.eps(size.dtype)) ** 2 * jnp.maximum(abs(point.value), start_size)
    lost = size <= jnp.minimum(vectors.size(x0) * limit, (c.ZERO_NOISE * found.surprise) ** 2)
    return lost & found.steady & jnp.isfinite(found.error)
