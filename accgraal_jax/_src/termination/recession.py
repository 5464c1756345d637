"""Whether a run has come to rest only because f's fall was lost in rounding.

Along a flat direction f may be level both ways, as with dummy variables. It may rise at a
definite place behind x, as a hinge does. Or its slope may have faded gradually, as with separated
classes, and then there is no minimiser.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Separable
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector


def lasting_curvature(start: Point, point: Point, travel: Vector, D: Vector) -> Vector:
    """The Hessian's diagonal D, or zero where it has collapsed, which the Jacobi scaling hides."""
    eps, fall = c.eps(point.value.dtype), abs(start.value - point.value)

    def one(D: Array, travel: Array, g0: Array) -> Array:
        # With its first slope, an entry would go much further now, and gain more than f has.
        further = D * abs(travel) <= eps**c.COLLAPSE * abs(g0)
        return jnp.where(further & (c.ONE_SIDED * jnp.sqrt(D) * jnp.sqrt(fall) <= abs(g0)), 0, D)

    return jax.tree.map(one, D, travel, start.grad)


def is_in_a_tail(
    problem: Problem,
    point: Point,
    origin: Vector,
    v: Vector,
    D: Vector,
    wanted: Array,
) -> tuple[Array, Array]:
    """Look along the ray x + tv, from about `origin`. Also returns the evaluations made.

    Entries that keep their curvature D make the ray inexact, so that a faint rise ahead must be
    excused. But beside a steep descent a real rise would pass for faint, so the descent along such
    a ray must die out: be lost in rounding at x, or underflow far ahead.
    """
    penalty, eps = problem.penalty, c.eps(point.value.dtype)
    if isinstance(penalty, Separable):  # a minimiser lies before a bound, or before L1 takes over
        v = jax.tree.map(_unless_blocked, v, penalty.l1, penalty.lower, penalty.upper)
    elif penalty is not None:
        far = vectors.add_scaled(point.x, c.ONE_SIDED**2, v)
        nearest = penalty.project(far)
        stays = vectors.norm1(vectors.sub(nearest, far)) <= vectors.norm1(v)
        rise = penalty.value(nearest) - penalty.value(point.x)
        wanted &= stays & (rise <= c.TAIL_SPAN * penalty.value(point.x))
    base = vectors.add_scaled(origin, 1.0, vectors.sub(vectors.sub(point.x, origin), v))
    vv, xx, slope = vectors.sums(
        lambda v, x, D, g: (D * v * v, D * x * x, g * v), v, point.x, D, point.grad
    )
    flat = c.NOISE_MARGIN * c.flat_curvature(vv.dtype, problem.has_hessian)
    vx = jnp.sqrt(vv) * jnp.sqrt(xx)
    rounding, excused = flat * (vv + vx), flat * vv + c.SCATTER * eps * vx
    wanted &= vectors.largest(v) > 0

    def descent(t: Array) -> Array:
        x = vectors.add_scaled(base, t, v)
        there = problem.evaluate(x if penalty is None else penalty.project(x))
        return jnp.where(there.value == jnp.inf, -jnp.inf, -vectors.dot(v, there.grad))

    def level(behind: Array) -> Array:
        return jnp.maximum(behind * eps**c.TAIL_DEPTH, rounding)

    # In turn: the descent ahead, behind and far ahead, bisection for where it is down to `level`,
    # and the descent a little before that.
    last = 3 + c.BISECTIONS

    def look(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, seen, low, high = carry
        middle = jnp.where(count == last, (1 - c.TAIL_SPAN) * low, jnp.sqrt(low) * jnp.sqrt(high))
        t = jnp.where(count == 1, 0, jnp.where(count == 2, c.FAR, middle))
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
        dies_out = (-slope <= c.ONE_SIDED * rounding) | (far == 0)
        never_rises = (ahead >= -excused) & jnp.where(vv == 0, ~(far < 0), dies_out)
        fades = (ahead <= level(behind)) & (behind > c.ONE_SIDED * rounding)
        return wanted & (count <= last) & never_rises & ((count < 2) | fades)

    zero = jnp.zeros_like(vv)
    start: tuple[Array, ...] = (
        zero.astype(jnp.int32),
        jnp.tile(zero, 4),
        zero + c.NEAREST,
        zero + c.AHEAD,
    )
    count, (_, behind, _, before), _, _ = lax.while_loop(going, look, start)
    edge = level(behind)
    return (count > last) & (before / edge <= (behind / edge) ** c.TAIL_DECAY), count


def _unless_blocked(v: Array, l1: Array, lower: Array, upper: Array) -> Array:
    return jnp.where((l1 > 0) | jnp.isfinite(jnp.where(v > 0, upper, lower)), 0, v)
