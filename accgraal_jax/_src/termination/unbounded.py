"""Whether F falls without end, judged by its values on the line from the start through x."""

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import only_if
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.estimate import Estimate
from accgraal_jax._src.vectors import Vector


def is_unbounded(
    problem: Problem, start: Point, end: Point, D: Vector, found: Estimate, faintest: Array
) -> tuple[Array, Array]:
    """F must fall in a straight line as far as it can be followed. Also returns the evaluations.

    That is to the end of the dtype's range, unless f curves across the line. Then rounding hides
    the slope once slope over distance, in the Jacobi scaling, is under `faintest`.
    """
    penalty, eps, travel = problem.penalty, c.eps(end.value.dtype), vectors.sub(end.x, start.x)
    slope, distance = vectors.sums(
        lambda g, v, u: (g * v, (v / u) ** 2), start.grad, travel, found.scaling
    )

    def look(t: Array) -> tuple[Array, Array]:
        x = vectors.add_scaled(end.x, t, travel)
        x = x if penalty is None else penalty.project(x)
        moved = vectors.sub(x, end.x)
        value = problem.smooth(x) + (0.0 if penalty is None else penalty.value(x))
        return value, c.SCATTER * vectors.dot(moved, vectors.mul(D, moved))

    def falls_on(_: Array) -> Array:
        reach = jnp.maximum(1, vectors.ratio(c.runaway(slope.dtype), vectors.largest(travel), 1.0))
        places = jnp.append(jnp.array([-1, -0.5, 0, 1], slope.dtype), reach)
        (first, halfway, now, ahead, last), (behind, *_, before, _) = lax.map(look, places)
        fall = abs(first - now)
        lasts = abs((now - last) / reach - fall) < (1 - c.ONWARD) * fall
        # The line's start may be steeper than the rest, so it is judged from halfway.
        noise = jnp.clip(c.SAMPLE_MARGIN * found.noise, c.SCATTER * eps**2, eps) * behind
        straight = halfway - now + noise >= c.STRAIGHT * fall
        goes_on = now - ahead + eps * before >= c.ONWARD * fall
        return lasts | ((fall < faintest * distance) & straight & goes_on)

    wanted = found.slopes | (abs(start.value - end.value) < faintest * distance)
    wanted &= abs(slope) > c.NOISE_MARGIN * eps * abs(start.value)
    return only_if(wanted, falls_on, wanted), jnp.where(wanted, jnp.int32(5), 0)
