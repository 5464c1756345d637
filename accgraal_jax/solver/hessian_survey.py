"""The survey for few unknowns: form the Hessian, and take the Newton step as the error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Separable
from accgraal_jax.method.segment import Point
from accgraal_jax.solver import survey
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.problem import Problem, follow
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import ravel

FEW = 16  # up to this many unknowns, a Hessian costs about as much as a few steps
HESSIAN_LIMIT = 256


def by_hessian(problem: Problem, best: Point, tol: Array, exacting: Array) -> Findings:
    x, unravel = ravel_pytree(best.x)
    limits = jnp.finfo(x.dtype)
    flat_pivot = survey.flat_curvature(tol)
    # XLA lifts products with a constant identity out of the loop: a gain only if they are needed.
    identity = follow(jnp.eye(x.size, dtype=x.dtype), x) + (0 if x.size <= FEW else 0 * x[None, :])

    def matrix_of(operator: Operator) -> Array:
        return jax.vmap(lambda v: ravel(operator(unravel(v))))(identity)

    def units(matrix: Array, slope: Array) -> Array:
        # Without curvature, a unit that makes the step as long as x; without a slope, any.
        span = jnp.where(jnp.any(x != 0), jnp.max(abs(x)), 1)
        diagonal = abs(jnp.sum(jnp.where(identity == 1, matrix, 0), axis=0))
        curved = diagonal > jnp.maximum(limits.eps * abs(slope) / span, limits.tiny / limits.eps)
        stiffness = jnp.where(curved, diagonal, abs(slope) / span / flat_pivot)
        stiffest = jnp.max(stiffness)
        return lax.rsqrt(jnp.where(stiffness > 0, stiffness, jnp.where(stiffest > 0, stiffest, 1)))

    H = matrix_of(survey.hessian_at(problem, best.x))
    unit = units(H, ravel(best.grad))
    system = survey.newton_system(
        problem, best, lambda v: unravel(vectors.times(H, ravel(v))), unravel(unit**2)
    )
    pull, inverse = ravel(system.pull), None
    if isinstance(problem.penalty, Separable | None):
        solved = _invert(H, unit, flat_pivot, False)
        inverse = solved.matrix
    if problem.penalty is not None:
        K, held = matrix_of(system.K), jnp.diag(matrix_of(system.free)) == 0
        solved = _invert(K, units(K, pull), flat_pivot, held)

    step = system.step(unravel(vectors.times(solved.matrix, pull)))
    size = survey.magnitude(problem, best.x, tol)
    limit = survey.own_scale(problem, size, exacting)
    error = survey.relative_error(step, size, unravel(unit), limit)
    error = jnp.where(solved.resolved, error, jnp.inf)
    if x.dtype == jnp.float32:
        direction, suspect = (
            system.free(unravel(solved.flat_direction)),
            solved.flat & (error <= tol),
        )
        level = survey.is_truly_flat(problem, best.x, direction, solved.least_curvature, suspect)
        error = jnp.where(level, error, jnp.inf)
    return Findings(unravel(unit), error, solved.flat, inverse, x.size)


class _Inverse(NamedTuple):
    matrix: Array
    flat: Array  # whether some direction has no curvature, to rounding
    resolved: Array  # whether such directions stand clearly apart from the others
    flat_direction: Array  # one of them
    least_curvature: Array  # what that direction could show from its own inaccuracy


def _invert(hessian: Array, unit: Array, flat_pivot: Array, ignored: Array | bool) -> _Inverse:
    """A positive definite inverse, by Gauss-Jordan sweeps with the largest pivot first.

    `unit` scales the Hessian to a unit diagonal. Pivots that are lost in rounding become
    `flat_pivot`; rows that are `ignored` do not count as flat.
    """
    size = len(unit)
    noise = 4 * size**0.5 * jnp.finfo(unit.dtype).eps
    index = jnp.arange(size)

    def sweep(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        A, remaining, pivots = carry  # `remaining` is the diagonal of the part not yet swept
        waiting = pivots < 0
        k = jnp.argmax(jnp.where(waiting, abs(remaining), -1))
        row, found, here = A[k], abs(remaining[k]), index == k
        pivot = jnp.where(found > noise, found, flat_pivot)
        scaled = jnp.where(here, -1, row) / pivot
        swept = jnp.where(here[None, :], scaled[:, None], A - jnp.outer(row, scaled))
        A = jnp.where(here[:, None], scaled[None, :], swept)
        return A, remaining - row * scaled, jnp.where(here, found, pivots)

    A = unit[:, None] * (hessian + hessian.T) / 2 * unit[None, :]
    A, _, pivots = lax.fori_loop(
        0,
        size,
        sweep,
        (A, jnp.sum(jnp.where(index[:, None] == index[None, :], A, 0), axis=0), 0 * unit - 1),
    )
    flat = (pivots <= noise) & jnp.logical_not(ignored)
    weakest = jnp.min(jnp.where(pivots > noise, pivots, 1))
    direction = flat_pivot * jnp.sum(
        A * jnp.where(flat, 2 + jnp.sin(index.astype(A.dtype)), 0)[None, :], axis=1
    )
    return _Inverse(
        matrix=-unit[:, None] * (A + A.T) / 2 * unit[None, :],
        flat=jnp.any(flat),
        resolved=~jnp.any(flat) | (weakest > 100 * noise),
        flat_direction=unit * direction,
        least_curvature=(noise**2 / weakest) * jnp.sum(direction**2),
    )
