"""The survey for many unknowns, from a few products with the Hessian."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method.penalty import residual
from accgraal_jax.method.segment import Point
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.gauge import Gauge
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import Vector

MOST_PROBES = 8


def by_probes(
    problem: Problem,
    best: Point,
    H: Operator,
    tol: Array,
    seed: Array,
    thorough: Array,
    exacting: Array,
) -> Findings:
    """Perturb every entry at random, in proportion to its scale, and watch the gradient.

    The error is the relative perturbation that changes each entry of the gradient by as much as
    it is now. Scales grow from |x| towards those that give all entries equal energy.
    """
    gauge = Gauge.at(best.x, problem.x0, tol)
    size, span = gauge.size, vectors.largest(gauge.size)
    limit = gauge.limited(jax.tree.map(lambda _: span, size), exacting & ~thorough)
    limits = jnp.finfo(span.dtype)
    least = jnp.where(span > 0, limits.eps * span, limits.tiny**0.25)

    def steps(scale: Vector, response: Vector) -> Vector:
        sizes = jax.tree.map(lambda s, r: vectors.ratio(s, r, 1.0), scale, response)
        return sizes if problem.penalty is None else problem.penalty.admit(sizes)

    def slope(scale: Vector, response: Vector) -> Vector:
        if problem.penalty is None:
            return best.grad
        return residual(problem.penalty, best.x, best.grad, steps(scale, response))

    def probe(carry: tuple[Array, Vector, Vector, Array]) -> tuple[Array, Vector, Vector, Array]:
        count, scale, response, _ = carry
        energy = vectors.largest(vectors.mul(size, response))

        def grow(scale: Array, response: Array, limit: Array) -> Array:
            even = jnp.sqrt(vectors.ratio(energy, response)) * jnp.sqrt(scale)
            return jnp.where(count > 0, jnp.maximum(scale, jnp.minimum(even, limit)), scale)

        scale = jax.tree.map(grow, scale, response, limit)
        # Without the barrier, XLA redraws an entry for each neighbour that reads it.
        change = H(lax.optimization_barrier(vectors.mul(scale, random_signs(scale, seed + count))))
        response = jax.tree.map(lambda r, c: jnp.maximum(r, abs(c)), response, change)
        pull = slope(scale, response)
        errors = jax.tree.map(lambda g, r: jnp.where(g == 0, 0, g / r), pull, response)
        return count + 1, scale, response, vectors.largest(errors)

    def unsure(carry: tuple[Array, Vector, Vector, Array]) -> Array:
        count, _, _, error = carry
        return (count < MOST_PROBES) & (thorough | (error > tol))

    def unit_of(scale: Array, response: Array, grad: Array) -> Array:
        # Where f is linear, a unit that makes the step about as long as x.
        return lax.rsqrt(jnp.maximum(response / scale, vectors.ratio(abs(grad), span, 0.0)))

    scale = jax.tree.map(lambda s: jnp.maximum(s, least), size)
    start = (0 * seed, scale, vectors.scale(0.0, scale), jnp.inf + span)
    count, scale, response, error = lax.while_loop(unsure, probe, start)
    unit = jax.tree.map(unit_of, scale, response, best.grad)
    flat = vectors.largest(vectors.mul(unit, unit)) > limits.max * limits.eps
    step = vectors.mul(steps(scale, response), slope(scale, response))
    return Findings(unit, error, step, flat, jnp.zeros_like(flat), None, count)


def random_signs(like: Vector, seed: Array) -> Vector:
    """Entries from ±[½, 1], by a hash of their position: cheaper to compile than `jax.random`."""

    def draw(number: int, leaf: Array) -> Array:
        bits = (seed + 1 + 977 * number).astype(jnp.uint32) + jnp.zeros_like(leaf, jnp.uint32)
        for axis, extent in enumerate(leaf.shape):
            bits = bits * jnp.uint32(2 * extent + 1) + lax.broadcasted_iota(
                jnp.uint32, leaf.shape, axis
            )
        for multiplier in (0x7FEB352D, 0x846CA68B, 0x9E3779B1):
            bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
        uniform = (bits >> 8).astype(leaf.dtype) / 2**24
        return jnp.where(uniform < 0.5, uniform - 1, uniform)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [draw(number, leaf) for number, leaf in enumerate(leaves)])
