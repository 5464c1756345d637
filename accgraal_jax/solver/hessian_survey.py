"""The survey for few unknowns: form the Hessian, and take the Newton step as the error."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Separable
from accgraal_jax.method.segment import Point
from accgraal_jax.solver import survey
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.gauge import Gauge
from accgraal_jax.solver.inversion import invert
from accgraal_jax.solver.problem import Problem, follow
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import ravel

HESSIAN_LIMIT = 256
CHEAP = 40  # steps; about what a verdict by probes costs
_MOST_ENTRIES = 2**23  # of the objective's intermediate values, over the columns formed together


def hessian_cost(problem: Problem) -> float:
    """Roughly, the steps that take as long as this survey."""
    size, work = vectors.size(problem.x0), problem.work
    # Products gain fivefold from being done together. A step costs something whatever f does.
    column, step = work.entrywise + work.products / 5, work.total + 3 * size**2 + 30_000
    return 2 + size * column / step


def by_hessian(problem: Problem, best: Point, H: Operator, tol: Array, exacting: Array) -> Findings:
    x, unravel = ravel_pytree(best.x)
    limits = jnp.finfo(x.dtype)
    flat_pivot = survey.flat_curvature(tol)
    identity = follow(jnp.eye(x.size, dtype=x.dtype), x)
    if hessian_cost(problem) > CHEAP:
        # XLA lifts products with a constant out of the loop, whether or not they are needed.
        identity += 0 * x[None, :]
    batches = min(x.size, math.ceil(x.size * problem.work.entrywise / _MOST_ENTRIES))

    def matrix_of(operator: Operator) -> Array:
        columns = jax.vmap(lambda v: ravel(operator(unravel(v))), 1, 1)
        if batches <= 1:
            return columns(identity).T
        padded = jnp.pad(identity, ((0, -x.size % batches), (0, 0))).reshape(batches, -1, x.size)
        return lax.map(lambda rows: columns(rows.T).T, padded).reshape(-1, x.size)[: x.size]

    def units(matrix: Array, slope: Array) -> Array:
        # Without curvature, a unit that makes the step as long as x; without a slope, any.
        span = jnp.where(jnp.any(x != 0), jnp.max(abs(x)), 1)
        diagonal = abs(jnp.sum(jnp.where(identity == 1, matrix, 0), axis=0))
        curved = diagonal > jnp.maximum(limits.eps * abs(slope) / span, limits.tiny / limits.eps)
        stiffness = jnp.where(curved, diagonal, abs(slope) / span / flat_pivot)
        stiffest = jnp.max(stiffness)
        return lax.rsqrt(jnp.where(stiffness > 0, stiffness, jnp.where(stiffest > 0, stiffest, 1)))

    hessian = matrix_of(H)
    unit = units(hessian, ravel(best.grad))
    system = survey.newton_system(
        problem, best, lambda v: unravel(vectors.times(hessian, ravel(v))), unravel(unit**2)
    )
    pull, inverse = ravel(system.pull), None
    if isinstance(problem.penalty, Separable | None):
        solved = invert(hessian, unit, flat_pivot, False)
        inverse = solved.matrix
    if problem.penalty is not None:
        K, held = matrix_of(system.K), jnp.diag(matrix_of(system.free)) == 0
        solved = invert(K, units(K, pull), flat_pivot, held)

    step = system.step(unravel(vectors.times(solved.matrix, pull)))
    gauge = Gauge.at(best.x, problem.x0, tol)
    error = gauge.error(step, gauge.limited(gauge.borrowed(unravel(unit)), exacting))
    direction = system.free(unravel(solved.flat_direction))
    suspect = solved.flat & solved.resolved & (error <= tol)
    landing = vectors.sub(best.x, step)  # where other directions add least to the slope
    level = survey.is_truly_flat(problem, landing, direction, solved.least_curvature, suspect)
    return Findings(
        unit=unravel(unit),
        error=jnp.where(solved.resolved & level, error, jnp.inf),
        step=step,
        flat=solved.flat,
        sharp=~solved.flat & (limits.eps * solved.condition <= tol),
        inverse=inverse,
        products=x.size,
    )
