"""The direction of least curvature, along which the gradient's rounding moves x furthest."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.krylov import Solved
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination import noise
from accgraal_jax._src.termination.landing import Landing, look_beyond
from accgraal_jax._src.vectors import Vector, ratio


class Weakest(NamedTuple):
    """In the Newton system's variables."""

    end: Point  # of its slope, if it is flat; or else the landing
    xi: Vector | None
    step: Vector  # how far x may be off along it, by its slope or its noise; zero if it is flat
    slopes: Array  # whether it is flat and its slope is real
    noise: Array  # of that slope, over the size of x
    curvature: Array  # for each unit of it; zero if it is flat
    evaluations: Array


def examine(
    problem: Problem,
    here: NewtonSystem,
    M: Operator,
    landing: Landing,
    solves: list[Solved],
    accuracy: Array,
    seed: Array,
) -> Weakest:
    """From the solves for a random vector and, to `accuracy`, for the two Newton steps."""
    (probe, *_, step), eps = solves, c.eps(accuracy.dtype)
    # What a solve leaves over may be flat, and a step's then points along the slope. With nothing
    # flat, one turn of inverse iteration finds the direction.
    n, flat = M(probe.solution), jnp.zeros_like(probe.flat)
    for solve in solves:
        n, flat = vectors.where(solve.flat, solve.left, n), flat | solve.flat
    n = vectors.scale(ratio(1.0, vectors.largest(n), 0.0), n)
    Kn, x = here.K(n), vectors.divide(landing.end.x, here.scaling)
    unsolved = jnp.where(step.flat, 0, probe.gain)

    def terms(n: Array, Kn: Array, x: Array, r: Array, d: Array, Kd: Array, left: Array) -> Any:
        leak = eps * abs(n * r) + unsolved * abs(Kn * left)  # the slope lent by other directions
        return n * (d + unsolved * left), n * (r - Kd), n * Kn, n * n, abs(n), x * x, leak

    # A trace of other directions in n swamps its curvature, but not the step's part along it.
    along, unexplained, curvature, nn, extent, xx, leak = vectors.sums(
        terms, n, Kn, x, landing.rhs, step.solution, step.image, step.left
    )
    samples = jnp.where(flat | (eps * nn > accuracy * curvature), jnp.int32(c.SAMPLES), 0)
    nudge = jnp.where(flat, c.FLAT_NUDGE * eps, c.NUDGE * eps**0.5).astype(nn.dtype)
    spread = noise.along(problem, here, landing, n, Kn, nudge, samples, seed)

    rounding = c.flat_curvature(nn.dtype, problem.has_hessian) * jnp.sqrt(nn)
    most = c.MOST_NOISE * rounding * (jnp.sqrt(xx) + jnp.sqrt(abs(landing.end.value)))
    relative = ratio(spread, jnp.sqrt(nn) * jnp.sqrt(xx), 0.0)
    # Noise in different entries partly cancels. The data's own rounding may lean one way in all.
    bias = jnp.where(relative > c.CANCELS * eps, c.BIAS * ratio(extent, jnp.sqrt(nn), 1.0), 0)
    excuse = jnp.minimum(c.SAMPLE_MARGIN * (spread + leak) + bias * spread, most)
    scatter = ratio(jnp.minimum(spread, most) / c.SAMPLE_MARGIN, curvature, 0.0)
    off = jnp.maximum(ratio(abs(along), nn, 0.0), scatter)
    slopes = flat & ~(abs(unexplained) <= excuse)
    level = jnp.maximum(excuse / c.SAMPLE_MARGIN, c.FOLLOWED * abs(unexplained))
    looks = jnp.where(slopes, jnp.int32(c.BISECTIONS), 0)
    end, xi = _follow(problem, here, landing, vectors.scale(jnp.sign(unexplained), n), level, looks)
    return Weakest(
        end=end,
        xi=xi,
        step=vectors.scale(jnp.where(flat, 0, off), n),
        slopes=slopes,
        noise=relative,
        curvature=jnp.where(flat, 0, ratio(curvature, nn, 1.0)),
        evaluations=samples + looks,
    )


def _follow(
    problem: Problem, here: NewtonSystem, landing: Landing, d: Vector, level: Array, looks: Array
) -> tuple[Point, Vector | None]:
    """Bisect for the furthest point along d at which f still falls by `level` for each unit.

    The slope shows there, even where the fall is far too small for a step to notice.
    """

    def look(_: Array, carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        low, high, end = carry
        t = jnp.sqrt(low) * jnp.sqrt(high)
        seen = look_beyond(problem, here, landing, vectors.scale(t, d))
        # By convexity the slope can only be spent. Far out, noise gives that either sign.
        first, spent = vectors.sums(lambda r, y, s: (r * s, y * s), landing.rhs, seen.y, seen.s)
        falls = (first - abs(spent) > t * level) & jnp.isfinite(seen.point.value)
        return vectors.where(falls, (t, high, (seen.point, seen.xi)), (low, t, end))

    size = vectors.largest(vectors.divide(landing.end.x, here.scaling))
    far = c.FAR * c.runaway(size.dtype) / vectors.largest(vectors.mul(here.scaling, d))
    start = c.eps(size.dtype) * size, far, (landing.end, landing.xi)
    return lax.fori_loop(0 * looks, looks, look, start)[2]
