"""Whether f falls along a ray to a value that it never attains.

Along a flat direction f may be level both ways, as with dummy variables. It may rise at a
definite place behind x, as a hinge does. Or its slope may have faded gradually, as with separated
classes, and then there is no minimiser.
"""

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector


def is_tail(
    problem: Problem, x: Vector, origin: Vector, way: Vector, v: Vector, rounding: Array
) -> tuple[Array, Array]:
    """Follow the slope along v, which has so much `rounding`, up the `way` to x and on along v.

    The way starts near `origin`. Also returns the evaluations made.
    """
    penalty, eps = problem.penalty, c.eps(vectors.real_dtype(x))
    wanted = vectors.largest(v) > 0
    if isinstance(penalty, Coupled):
        far = vectors.add_scaled(x, c.OPEN_WAY, v)
        nearest = penalty.project(far)
        stays = vectors.norm1(vectors.sub(nearest, far)) <= vectors.norm1(v)
        rise = penalty.value(nearest) - penalty.value(x)
        wanted &= stays & (rise <= c.TAIL_SPAN * penalty.value(x))
    aside = vectors.sub(vectors.sub(x, origin), way)  # in this order, since x may be huge
    base = vectors.add_scaled(origin, 1.0, aside)
    reach = c.FAR * jnp.maximum(1, vectors.ratio(vectors.largest(x), vectors.largest(v), 1.0))

    def descent(t: Array) -> Array:
        on_the_way = vectors.add_scaled(base, jnp.minimum(t, 1), way)
        beyond = vectors.add_scaled(on_the_way, jnp.maximum(t - 1, 0), v)
        there = problem.evaluate(problem.project(beyond))
        return jnp.where(there.value == jnp.inf, -jnp.inf, -vectors.dot(v, there.grad))

    def level(behind: Array) -> Array:
        return jnp.maximum(behind * eps**c.TAIL_DEPTH, rounding)

    # In turn: the descent ahead, behind and far ahead, bisection for where it is down to `level`,
    # and the descent a little before that.
    last = 3 + c.BISECTIONS

    def look(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, seen, low, high = carry
        middle = jnp.where(count == last, (1 - c.TAIL_SPAN) * low, jnp.sqrt(low) * jnp.sqrt(high))
        t = jnp.where(count == 1, 0, jnp.where(count == 2, reach, middle))
        found = descent(jnp.where(count == 0, c.AHEAD, t))
        steep = found >= level(seen[1])
        return (
            count + 1,
            jnp.where(jnp.arange(4, dtype=count.dtype) == jnp.minimum(count, 3), found, seen),
            jnp.where((count >= 3) & steep, middle, low),
            jnp.where((count >= 3) & ~steep, middle, high),
        )

    def going(carry: tuple[Array, ...]) -> Array:
        count, (ahead, behind, far, _) = carry[:2]
        # Noise grows with the distance, and a descent that dies out falls at least as its inverse.
        left = c.MISMATCH / reach * jnp.where(far > 0, abs(ahead), 0)
        levels_off = (ahead >= -c.AHEAD * rounding) & ~(abs(far) > reach * rounding + left)
        fades = (ahead <= level(behind)) & (behind > c.NOISE_MARGIN * rounding)
        return wanted & (count <= last) & levels_off & ((count < 2) | fades)

    zero = jnp.zeros_like(rounding)
    start: tuple[Array, ...] = (
        zero.astype(jnp.int32),
        jnp.tile(zero, 4),
        zero + c.NEAREST,
        zero + c.AHEAD,
    )
    count, (_, behind, _, before), _, _ = lax.while_loop(going, look, start)
    edge = level(behind)
    return (count > last) & (before / edge <= (behind / edge) ** c.TAIL_DECAY), count
