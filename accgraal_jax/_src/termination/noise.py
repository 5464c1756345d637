"""The gradient's rounding, sampled at points around x."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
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


def averaged(problem: Problem, point: Point, samples: Array, seed: Array) -> Point:
    """With the mean gradient of points that lie in pairs on either side, each rounded afresh."""
    x, penalty = point.x, problem.penalty
    size = vectors.scale(c.NUDGE * c.eps(point.value.dtype) ** 0.5, x)
    if penalty is not None:
        ends = [vectors.add_scaled(x, sign, size) for sign in (1.0, -1.0)]
        for end in ends:
            size = jax.tree.map(lambda s, a, b: s * (a == b), size, end, penalty.confine(end))

    def sample(count: Array, total: Vector) -> Vector:
        shift = vectors.mul(vectors.random_signs(x, c.AVERAGED * seed + count // 2), size)
        sign = (1 - 2 * (count % 2)).astype(point.value.dtype)
        grad = problem.evaluate(vectors.add_scaled(x, sign, shift)).grad
        return vectors.add_scaled(total, 1 / c.AVERAGED, vectors.sub(grad, point.grad))

    shift = lax.fori_loop(0 * samples, samples, sample, vectors.scale(0.0, x))
    return point.replace(grad=jax.tree.map(lambda g, s: g + jnp.nan_to_num(s), point.grad, shift))
