"""Surveys: a look at the curvature at x̄ that does not depend on the path taken.

A run sees only the directions that it has moved in, so its own estimate of its error can be
far too small. A survey measures the error afresh, and gives the metric what it finds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Separable, residual
from accgraal_jax.method.segment import Point
from accgraal_jax.solver import curvature
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.problem import Problem
from accgraal_jax.vectors import Vector

_MOST_PROBES = 8


class Findings(NamedTuple):
    unit: Vector  # about 1/√Hᵢᵢ; not finite and positive where nothing was learned
    error: Array  # the largest error of an entry, relative to its scale
    flat: Array  # whether f has no curvature in some direction
    inverse: Array | None  # H⁻¹, if H was formed
    products: Array | int


def magnitude(problem: Problem, x: Vector, tol: Array) -> Vector:
    """|x|, with a floor from the start so that a minimiser at zero can be reached."""
    return jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, problem.x0)


def by_hessian(problem: Problem, best: Point, tol: Array, slack: Array) -> Findings:
    """Form the Hessian. The error is the Newton step."""
    (x, unravel), grad = ravel_pytree(best.x), ravel_pytree(best.grad)[0]
    limits = jnp.finfo(x.dtype)

    def on_flat(operator: Operator) -> Operator:
        return lambda v: ravel_pytree(operator(unravel(v)))[0]

    def matrix_of(operator: Operator) -> Array:
        return jax.vmap(on_flat(operator))(jnp.eye(x.size, dtype=x.dtype))

    def units(diagonal: Array, slope: Array) -> Array:
        # Without curvature, a unit that makes the step as long as x; without a slope, any.
        span = jnp.where(jnp.any(x != 0), jnp.max(abs(x)), 1)
        curved = abs(diagonal) > jnp.maximum(limits.eps * abs(slope) / span, limits.tiny / limits.eps)
        stiffness = jnp.where(curved, abs(diagonal), abs(slope) / span / flat_pivot)
        stiffest = jnp.max(stiffness)
        return lax.rsqrt(jnp.where(stiffness > 0, stiffness, jnp.where(stiffest > 0, stiffest, 1)))

    flat_pivot = jnp.clip(30 * limits.eps / tol, limits.eps**0.5, 1)
    H = matrix_of(_hessian(problem, best.x))
    unit = units(jnp.diag(H), grad)
    none, free = jnp.zeros_like(x, bool), lambda v: v
    if problem.penalty is None:
        solved = curvature.invert(H, unit, flat_pivot, none)
        step, inverse = vectors.times(solved.matrix, grad), solved.matrix
    else:
        steps = problem.penalty.admit(unravel(unit**2))
        hessian = lambda v: unravel(vectors.times(H, ravel_pytree(v)[0]))  # noqa: E731
        prox = problem.penalty.prox
        landing, P = curvature.linearise(lambda v: prox(v, steps), vectors.sub(best.x, vectors.mul(steps, best.grad)))
        K = curvature.reduced_hessian(hessian, P, steps)
        b, free = x - ravel_pytree(landing)[0], on_flat(P)
        pull = free(b / ravel_pytree(steps)[0] - vectors.times(H, b))
        reduced = matrix_of(K)
        held = jnp.diag(matrix_of(P)) == 0
        solved = curvature.invert(reduced, units(jnp.diag(reduced), pull), flat_pivot, held)
        step, inverse = b + free(vectors.times(solved.matrix, pull)), None
        if isinstance(problem.penalty, Separable):
            inverse = curvature.invert(H, unit, flat_pivot, none).matrix

    # Each entry is judged against its own size plus the size of x in that entry's unit.
    size = ravel_pytree(magnitude(problem, best.x, tol))[0]
    borrowed = jnp.minimum(jnp.max(size), unit * jnp.max(size / unit))
    scale = size + jnp.where(abs(step) < size / 2, jnp.minimum(borrowed, slack * size), borrowed)
    error = vectors.largest(jnp.where(step == 0, 0, step / scale))
    error = jnp.where(solved.resolved, error, jnp.inf)
    if x.dtype == jnp.float32:  # in float64, only condition numbers past 1e14 could pass for flat
        direction = free(solved.flat_direction)

        def check(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            curved = _is_curved(problem, best.x, unravel(direction), solved.least_curvature)
            return jnp.where(curved, jnp.inf, error), ~carry[1]

        error, _ = lax.while_loop(lambda c: c[1], check, (error, solved.flat & (error <= tol)))
    return Findings(unravel(unit), error, solved.flat, inverse, x.size)


def _is_curved(problem: Problem, x: Vector, direction: Vector, least: Array) -> Array:
    """Whether f curves along a direction that the Hessian's rounding shows as flat.

    A product taken along the direction itself can be far more accurate than the matrix. It
    counts if it comes out the same, three times, under different roundings.
    """

    def along(shift: Array) -> Array:
        nearby = jax.tree.map(lambda x: x * (1 - 1e-5 * shift), x)
        if problem.penalty is not None:
            nearby = problem.penalty.project(nearby)
        v = vectors.scale(1 + shift / 7, direction)
        return vectors.dot(v, _hessian(problem, nearby)(v)) / (1 + shift / 7) ** 2

    found = lax.map(along, jnp.arange(3, dtype=least.dtype))
    return jnp.min(found) > jnp.maximum(least, 0.9 * jnp.max(found))


def by_probes(problem: Problem, best: Point, tol: Array, seed: Array, thorough: Array) -> Findings:
    """Perturb every entry at random, in proportion to its scale, and watch the gradient.

    The error is the relative perturbation that changes each entry of the gradient by as much as
    it is now. Scales grow from |x| towards those that give all entries equal energy.
    """
    hessian = _hessian(problem, best.x)
    size = magnitude(problem, best.x, tol)
    span = vectors.largest(size)
    limits = jnp.finfo(span.dtype)
    least = jnp.maximum(limits.eps * span, limits.tiny**0.25 * (span == 0).astype(span.dtype))

    def probe(carry: tuple[Array, Vector, Vector, Array]) -> tuple[Array, Vector, Vector, Array]:
        count, scale, response, _ = carry
        energy = vectors.largest(vectors.mul(size, response))

        def grow(scale: Array, response: Array) -> Array:
            even = jnp.sqrt(vectors.ratio(energy, response)) * jnp.sqrt(scale)
            return jnp.where(count > 0, jnp.maximum(scale, jnp.minimum(even, span)), scale)

        scale = jax.tree.map(grow, scale, response)
        change = hessian(vectors.mul(scale, _random_signs(scale, seed + count)))
        response = jax.tree.map(lambda r, c: jnp.maximum(r, abs(c)), response, change)
        slope = best.grad
        if problem.penalty is not None:
            steps = jax.tree.map(lambda s, r: vectors.ratio(s, r, 1.0), scale, response)
            slope = residual(problem.penalty, best.x, best.grad, problem.penalty.admit(steps))
        errors = jax.tree.map(lambda g, r: jnp.where(g == 0, 0, g / r), slope, response)
        return count + 1, scale, response, vectors.largest(errors)

    def unsure(carry: tuple[Array, Vector, Vector, Array]) -> Array:
        count, _, _, error = carry
        return (count < _MOST_PROBES) & (thorough | (error > tol))

    scale = jax.tree.map(lambda s: jnp.maximum(s, least), size)
    start = (0 * seed, scale, vectors.scale(0.0, scale), jnp.inf + span)
    count, scale, response, error = lax.while_loop(unsure, probe, start)
    unit = jax.tree.map(lambda s, r: jnp.sqrt(s) / jnp.sqrt(r), scale, response)
    flat = vectors.largest(jax.tree.map(lambda u: u * u, unit)) > limits.max * limits.eps
    return Findings(unit, error, flat, None, count)


def _hessian(problem: Problem, x: Vector) -> Operator:
    confine = (lambda x: x) if problem.penalty is None else problem.penalty.project
    return curvature.linearise(jax.grad(problem.smooth), x, confine)[1]


def _random_signs(like: Vector, seed: Array) -> Vector:
    """Entries from ±[½, 1], by a hash of their position: cheaper to compile than `jax.random`."""

    def draw(number: int, leaf: Array) -> Array:
        bits = (seed + 1 + 977 * number).astype(jnp.uint32) + jnp.zeros_like(leaf, jnp.uint32)
        for axis, extent in enumerate(leaf.shape):
            bits = bits * jnp.uint32(2 * extent + 1) + lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)
        for multiplier in (0x7FEB352D, 0x846CA68B, 0x9E3779B1):
            bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
        uniform = (bits >> 8).astype(leaf.dtype) / 2**24
        return jnp.where(uniform < 0.5, uniform - 1, uniform)

    leaves, structure = jax.tree.flatten(like)
    return structure.unflatten([draw(number, leaf) for number, leaf in enumerate(leaves)])
