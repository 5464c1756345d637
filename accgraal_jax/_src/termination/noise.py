"""The gradient's rounding, sampled at points around x."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.method.penalty import Coupled, Separable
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


def in_slopes(problem: Problem, point: Point, rays: Vector, seed: Array) -> Array:
    """The largest change of the slope along each of the stacked rays, as x is rounded afresh."""
    x, nudge = point.x, c.RAY_NUDGE * c.eps(point.value.dtype)

    def sample(count: Array) -> Array:
        shift = vectors.mul(vectors.random_signs(x, seed + count), x)
        there = problem.evaluate(problem.project(vectors.add_scaled(x, nudge, shift)))
        return abs(jax.vmap(vectors.dot, (0, None))(rays, vectors.sub(there.grad, point.grad)))

    changes = lax.map(sample, jnp.arange(c.SAMPLES, dtype=jnp.int32))
    return jnp.where(jnp.isfinite(changes), changes, 0).max(axis=0)


def in_prox(here: NewtonSystem, curvature: Array) -> Array:
    """The error that a prox's rounding may hide, given the least curvature in the Newton system.

    If an entry's step falls far short of Jacobi's, the pull on it is too small to change its
    digits. No sample shows that, and the entry passes for flat.
    """
    condition = jnp.minimum(here.shortfall, vectors.ratio(1.0, curvature, jnp.inf))
    error = c.PROX_ROUNDINGS * c.eps(curvature.dtype) * condition
    return jnp.where(error < 1, error, jnp.inf)


def in_faint_entries(
    problem: Problem, here: NewtonSystem, end: Point, weights: Vector, tol: Array, wanted: Array
) -> tuple[Array, Array]:
    """The error that rounding may hide in entries of faint curvature, and the evaluations made.

    The Jacobi scaling makes such an entry look as good as any. But if its gradient is a difference
    of large terms, that is noisy or moves in steps, and may be zero much further off than `tol`.
    So the entry is moved further and further, until its gradient follows.
    """
    penalty, x, u = problem.penalty, end.x, here.scaling
    none = jnp.zeros_like(end.value)
    assert not isinstance(penalty, Coupled)  # its domain need not hold both sides of x
    span = vectors.largest(vectors.divide(x, u))
    least = jnp.sqrt(tol / (c.NOISE_MARGIN * c.eps(tol.dtype)))
    most = c.MOST_NOISE * c.eps(tol.dtype) * (span**2 + abs(end.value))

    def measure(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        stretch, hidden, evaluations = carry

        def move(u: Array, w: Array) -> Array:
            return jnp.where(w * span > least, stretch * u / w, 0)

        v = _within(penalty, x, here.free(jax.tree.map(move, u, weights)))

        def sample(t: Array) -> tuple[Vector, Vector]:
            point, H = problem.expand(vectors.add_scaled(x, t, v))
            outside = jnp.where(jnp.isfinite(point.value), 0, jnp.nan)  # f's domain
            return jax.tree.map(lambda g: g + outside, point.grad), H(v)

        def departure(g: Array, Hv: Array, v: Array, u: Array, w: Array) -> Array:
            # Even across a kink, the gradient's rise should lie between what the two ends say.
            rise, ends = g[1:] - g[:-1], (Hv[1:], Hv[:-1])
            off = jnp.fmax(*abs(rise - jnp.clip(rise, jnp.minimum(*ends), jnp.maximum(*ends))))
            return jnp.where((v > 0) & (off * u < most * w), off * u * w, 0)

        seen = lax.map(sample, jnp.arange(-1, 2).astype(tol.dtype))
        off = c.DEPARTURE * vectors.largest(jax.tree.map(departure, *seen, v, u, weights))
        return c.FURTHER * stretch, jnp.maximum(hidden, off), evaluations + 3

    def going(carry: tuple[Array, Array, Array]) -> Array:
        stretch, hidden, evaluations = carry
        lags = (hidden > c.LAG * stretch) & (stretch < c.STRETCH * c.LOOSEST_TOL)
        return wanted & ((evaluations == 0) | lags)

    wanted &= vectors.largest(weights) * span > least
    wanted &= span > tol * vectors.largest(vectors.divide(problem.x0, u))  # at zero, all is noise
    start = follow((c.STRETCH * tol, none, jnp.int32(0)), (x, wanted))
    return lax.while_loop(going, measure, start)[1:]


def averaged(problem: Problem, point: Point, wanted: Array, seed: Array) -> tuple[Point, Array]:
    """The point with the mean of gradients from either side of it, and their number."""
    x, penalty = point.x, problem.penalty
    if isinstance(penalty, Coupled):  # its domain need not hold both points of a pair
        return point, jnp.int32(0)
    size = _within(penalty, x, vectors.scale(c.NUDGE * c.eps(point.value.dtype) ** 0.5, x))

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


def _within(penalty: Separable | None, x: Vector, shift: Vector) -> Vector:
    """The shift, but for entries that have no room for it on both sides."""

    def one(shift: Array, x: Array, lower: Array, upper: Array) -> Array:
        return jnp.where(2 * abs(shift) <= jnp.minimum(x - lower, upper - x), shift, 0)

    return shift if penalty is None else jax.tree.map(one, shift, x, penalty.lower, penalty.upper)
