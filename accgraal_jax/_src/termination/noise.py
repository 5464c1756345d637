"""The gradient's rounding, sampled at points around x."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.landing import Landing, look_beyond
from accgraal_jax._src.vectors import Vector


def along(
    problem: Problem,
    here: NewtonSystem,
    landing: Landing,
    n: Vector,
    Kn: Vector,
    nudge: Array,
    samples: Array,
    seed: Array,
) -> Array:
    """The largest change of the slope along n that K does not explain, as x is nudged at random."""
    x = vectors.divide(landing.end.x, here.scaling)

    def sample(count: Array, most: Array) -> Array:
        shift = vectors.mul(vectors.random_signs(n, 16 * seed + 9 + count), x)
        seen = look_beyond(problem, here, landing, vectors.scale(nudge, here.free(shift)))
        surprise = vectors.sums(lambda n, Kn, y, z: (n * y - Kn * z,), n, Kn, seen.y, seen.z)
        return jnp.fmax(most, abs(surprise[0]))

    return lax.fori_loop(0 * samples, samples, sample, jnp.zeros_like(landing.end.value))


def averaged(problem: Problem, point: Point, wanted: Array, seed: Array) -> tuple[Point, Array]:
    """The point with the mean of gradients from either side of it, and their number."""
    x, penalty = point.x, problem.penalty
    if isinstance(penalty, Coupled):  # its domain need not hold both points of a pair
        return point, jnp.int32(0)
    size = vectors.scale(c.NUDGE * c.eps(point.value.dtype) ** 0.5, x)
    if penalty is not None:
        size = jax.tree.map(_within, size, x, penalty.lower, penalty.upper)

    def sample(count: Array, total: Vector) -> Vector:
        shift = vectors.mul(vectors.random_signs(x, c.AVERAGED * seed + count // 2), size)
        sign = (1 - 2 * (count % 2)).astype(point.value.dtype)
        grad = problem.evaluate(vectors.add_scaled(x, sign, shift)).grad
        return vectors.add_scaled(total, 1 / c.AVERAGED, vectors.sub(grad, point.grad))

    samples = jnp.where(wanted, jnp.int32(c.AVERAGED), 0)
    shift = lax.fori_loop(0 * samples, samples, sample, vectors.scale(0.0, x))
    grad = jax.tree.map(
        lambda g, shift: g + jnp.where(jnp.isfinite(shift), shift, 0), point.grad, shift
    )
    return point.replace(grad=grad), samples


def _within(size: Array, x: Array, lower: Array, upper: Array) -> Array:
    return jnp.where(2 * abs(size) <= jnp.minimum(x - lower, upper - x), size, 0)
