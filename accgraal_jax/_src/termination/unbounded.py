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

# From x, in lengths of the way travelled. The start of the line may be steeper than the rest.
_PLACES = -1, -0.5, 0, 1, jnp.inf


def is_unbounded(
    problem: Problem, start: Point, found: Estimate, D: Vector, faintest: Array
) -> tuple[Array, Array]:
    """F must fall in a straight line as far as it can be followed. Also returns the evaluations.

    That is to the end of the dtype's range, unless f curves across the line. Then rounding hides
    the slope once slope over distance, in the Jacobi scaling, is under `faintest`.
    """
    penalty, end, dtype = problem.penalty, found.end, faintest.dtype
    eps, travel = c.eps(dtype), vectors.sub(end.x, start.x)
    promised, distance = vectors.sums(
        lambda g, v, u: ((g * u) ** 2, (v / u) ** 2), start.grad, travel, found.scaling
    )

    def is_faint(fall: Array) -> Array:
        """A raw year is faint too, but gains little more than a Jacobi step promises."""
        least = c.NOISE_MARGIN * (promised + eps * abs(start.value))
        return (least < fall) & (fall < faintest * distance)

    def look(t: Array) -> tuple[Array, Array, Array]:
        x = problem.project(vectors.add_scaled(end.x, t, travel))
        value = problem.smooth(x) + (0.0 if penalty is None else penalty.value(x))
        moved = vectors.sub(x, end.x)
        return value, vectors.dot(moved, vectors.mul(D, moved)), vectors.largest(moved)

    def falls_on(_: Array) -> Array:
        reach = jnp.maximum(1, vectors.ratio(c.runaway(dtype), vectors.largest(travel), 1.0))
        values, energies, moves = lax.map(look, jnp.minimum(jnp.array(_PLACES, dtype), reach))
        first, halfway, now, ahead, last = values
        # A run that has come to rest above its start has only noise left in its values.
        fall = jnp.where(found.error <= c.LOOSEST_TOL, abs(first - now), first - now)
        lasts = abs((now - last) / reach - fall) < (1 - c.ONWARD) * fall
        noise = c.SCATTER * (c.SAMPLE_MARGIN * found.noise + c.SCATTER * eps**2)
        straight = halfway - now + noise * energies[0] >= c.STRAIGHT * fall
        goes_on = now - ahead + (noise + c.SCATTER * eps) * energies[-2] >= c.ONWARD * fall
        unblocked = moves[-1] >= c.ONWARD * c.runaway(dtype)
        return lasts | (is_faint(fall) & straight & goes_on & unblocked)

    wanted = found.slopes | is_faint(abs(start.value - end.value))
    return only_if(wanted, falls_on, wanted), jnp.where(wanted, jnp.int32(len(_PLACES)), 0)
