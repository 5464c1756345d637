"""The direction of least curvature, along which the gradient's rounding moves x furthest."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.newton.krylov import Solved
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.landing import Landing
from accgraal_jax._src.vectors import Vector, ratio


class Weakest(NamedTuple):
    """In the Newton system's variables."""

    step: Vector  # how far x may be off along it, by its slope or its noise; zero if it is flat
    slopes: Array  # whether it is flat and its slope is real
    unique: Array  # whether its curvature is clear of rounding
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

    def terms(n: Array, Kn: Array, x: Array, r: Array, image: Array, left: Array) -> Any:
        leak = eps * abs(n * r) + unsolved * abs(Kn * left)  # the slope lent by other directions
        return n * r, n * (r - image), n * Kn, n * n, x * x, leak

    slope, unexplained, curvature, nn, xx, leak = vectors.sums(
        terms, n, Kn, x, landing.rhs, step.image, step.left
    )
    samples = jnp.where(flat | (eps * nn > accuracy * curvature), jnp.int32(c.SAMPLES), 0)
    nudge = jnp.where(flat, c.FLAT_NUDGE * eps, c.NUDGE * eps**0.5).astype(nn.dtype)
    noise = _noise(problem, here, landing, n, Kn, nudge, samples, seed)

    rounding = c.flat_curvature(nn.dtype, problem.has_hessian) * jnp.sqrt(nn)
    most = c.MOST_NOISE * rounding * (jnp.sqrt(xx) + jnp.sqrt(abs(landing.end.value)))
    cancels = noise > c.CANCELS * eps * jnp.sqrt(nn) * jnp.sqrt(xx)
    excuse = c.SAMPLE_MARGIN * (noise + leak) + jnp.where(cancels, c.BIAS * noise, 0)
    off = jnp.maximum(abs(slope), jnp.minimum(noise, most) / c.SAMPLE_MARGIN)
    return Weakest(
        step=vectors.scale(jnp.where(flat, 0, ratio(off, curvature, 0.0)), n),
        slopes=flat & ~(abs(unexplained) <= jnp.minimum(excuse, most)),
        unique=~flat & (eps * nn <= c.NEARLY_FLAT * curvature),
        evaluations=samples,
    )


def _noise(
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
    end, u = landing.end, here.scaling

    def sample(count: Array, most: Array) -> Array:
        signs = vectors.random_signs(n, 16 * seed + 9 + count)
        shift = here.free(vectors.mul(signs, vectors.divide(end.x, u)))
        x, xi = here.land(vectors.add_scaled(landing.z, nudge, shift))
        change, moved = vectors.sub(problem.evaluate(x).grad, end.grad), vectors.sub(x, end.x)
        if xi is not None:  # then K acts on the prox's input
            turned = vectors.sub(xi, landing.xi)
            change = vectors.add_scaled(change, 1.0, turned)
            moved = vectors.add_scaled(moved, 1.0, vectors.mul(u, vectors.mul(u, turned)))
        surprise = vectors.sums(
            lambda n, Kn, u, y, s: (n * u * y - Kn * s / u,), n, Kn, u, change, moved
        )
        return jnp.fmax(most, abs(surprise[0]))

    return lax.fori_loop(0 * samples, samples, sample, jnp.zeros_like(end.value))
