"""The surveys for many unknowns, from a few products with the Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method.penalty import residual
from accgraal_jax.method.segment import Point
from accgraal_jax.metrics import Dense, LimitedMemory, Metric
from accgraal_jax.solver import survey
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import Vector

_MOST_PROBES = 8


def by_probes(
    problem: Problem, best: Point, tol: Array, seed: Array, thorough: Array, exacting: Array
) -> Findings:
    """Perturb every entry at random, in proportion to its scale, and watch the gradient.

    The error is the relative perturbation that changes each entry of the gradient by as much as
    it is now. Scales grow from |x| towards those that give all entries equal energy.
    """
    H = survey.hessian_at(problem, best.x)
    size = survey.magnitude(problem, best.x, tol)
    span = vectors.largest(size)
    limit = survey.own_scale(problem, size, exacting & ~thorough)
    limits = jnp.finfo(span.dtype)
    least = jnp.where(span > 0, limits.eps * span, limits.tiny**0.25)

    def probe(carry: tuple[Array, Vector, Vector, Array]) -> tuple[Array, Vector, Vector, Array]:
        count, scale, response, _ = carry
        energy = vectors.largest(vectors.mul(size, response))

        def grow(scale: Array, response: Array, limit: Array) -> Array:
            even = jnp.sqrt(vectors.ratio(energy, response)) * jnp.sqrt(scale)
            return jnp.where(count > 0, jnp.maximum(scale, jnp.minimum(even, limit)), scale)

        scale = jax.tree.map(grow, scale, response, limit)
        change = H(vectors.mul(scale, _random_signs(scale, seed + count)))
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

    def unit_of(scale: Array, response: Array, grad: Array) -> Array:
        # Where f is linear, a unit that makes the step about as long as x.
        return lax.rsqrt(jnp.maximum(response / scale, vectors.ratio(abs(grad), span, 0.0)))

    scale = jax.tree.map(lambda s: jnp.maximum(s, least), size)
    start = (0 * seed, scale, vectors.scale(0.0, scale), jnp.inf + span)
    count, scale, response, error = lax.while_loop(unsure, probe, start)
    unit = jax.tree.map(unit_of, scale, response, best.grad)
    flat = vectors.largest(vectors.mul(unit, unit)) > limits.max * limits.eps
    return Findings(unit, error, flat, None, count)


class _Search(NamedTuple):
    products: Array
    v: Vector  # what is left of the random vector
    r: Vector  # Kv
    p: Vector
    energy: Array  # ⟨r, Mr⟩
    newton: Vector
    drop: Array  # of ⟨v, Kv⟩


def look_for_weak_directions(
    problem: Problem,
    best: Point,
    tol: Array,
    seed: Array,
    found: Findings,
    metric: Metric,
    budget: Array,
    wanted: Array,
) -> Findings:
    """Raise the error by what hides in directions too weak for their gradient to show.

    Conjugate gradients drive a random vector to zero, which they cannot do without meeting every
    weak direction. The Newton step is solved along the way, in the same directions.
    """
    eps = float(jnp.finfo(tol.dtype).eps)
    size = survey.magnitude(problem, best.x, tol)
    limit = survey.own_scale(problem, size, jnp.asarray(False))
    known = jax.tree.map(lambda u: jnp.where((u > 0) & (u < jnp.inf), u, 1), found.unit)
    steps = vectors.mul(known, known) if metric is None else metric.diagonal
    unit = jax.tree.map(jnp.sqrt, steps)

    def precondition(r: Vector) -> Vector:
        if problem.penalty is None and isinstance(metric, Dense | LimitedMemory):
            return metric.apply(r)
        return vectors.mul(steps, r)

    def squared(v: Vector) -> Array:
        return vectors.sums(lambda v, u: ((v / u) ** 2,), v, unit)[0]

    def survives(s: _Search) -> Array:
        return squared(s.v) > 1e-5

    def search(carry: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        x, error, products = carry
        system = survey.newton_system(
            problem, best.replace(x=x), survey.hessian_at(problem, x), steps
        )

        def begin(v: Vector, newton: Vector, count: Array) -> _Search:
            r = system.K(v)
            p = precondition(r)
            energy = vectors.dot(r, p)
            return _Search(count + 1, v, r, p, energy, newton, 0 * energy)

        def iterate(s: _Search) -> _Search:
            Kp = system.K(s.p)
            bend, pull = vectors.sums(lambda p, Kp, g: (p * Kp, p * g), s.p, Kp, system.pull)
            alpha = vectors.ratio(s.energy, bend, 0.0)
            r = vectors.add_scaled(s.r, -alpha, Kp)
            z = precondition(r)
            energy = jnp.where(bend > 0, vectors.dot(r, z), 0)
            return _Search(
                products=s.products + 1,
                v=vectors.add_scaled(s.v, -alpha, s.p),
                r=r,
                p=vectors.add_scaled(z, energy / s.energy, s.p),
                energy=energy,
                newton=vectors.add_scaled(s.newton, vectors.ratio(pull, bend, 0.0), s.p),
                drop=s.drop + alpha * s.energy,
            )

        def descend(start: _Search, fall: float) -> _Search:
            def going(s: _Search) -> Array:
                return survives(s) & (s.energy > fall**2 * start.energy) & (s.products < budget)

            return lax.while_loop(going, iterate, start)

        # The seed depends on the carry, or for a quadratic XLA would lift the search out.
        signs = _random_signs(unit, seed + _MOST_PROBES + products)
        noise = system.free(vectors.mul(unit, signs))
        start = begin(noise, vectors.scale(0.0, noise), products)
        end = descend(start, max(4 * eps, 1e-12))
        if tol.dtype == jnp.float32:  # once more, from the true residual, to shed the rounding
            end = descend(begin(end.v, end.newton, end.products), 1e-2)

        # What survives is flat to rounding. Its slope must be too.
        pull, bend = vectors.sums(lambda v, g, r: (v * g, v * r), end.v, system.pull, end.r)
        stiffness = abs(bend) + survey.flat_curvature(tol) * squared(end.v)
        newton = vectors.add_scaled(
            end.newton, jnp.where(survives(end), pull / stiffness, 0), end.v
        )
        error = jnp.maximum(error, survey.relative_error(system.step(newton), size, unit, limit))
        error = jnp.where(end.products < budget, error, jnp.inf)
        if tol.dtype == jnp.float32:
            suspect = survives(end) & (error <= tol)
            least = end.drop / 100 + (2 * eps) ** 2 * start.energy * squared(end.v) / squared(noise)
            level = survey.is_truly_flat(problem, x, system.free(end.v), least, suspect)
            error = jnp.where(level, error, jnp.inf)
        return x, error, end.products

    _, error, products = survey.only_if(wanted, search, (best.x, found.error, 0 * seed))
    return found._replace(error=error, products=found.products + products)


def _random_signs(like: Vector, seed: Array) -> Vector:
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
