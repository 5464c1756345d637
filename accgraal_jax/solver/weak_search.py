"""The search that completes a survey by probes: for directions too weak for them to see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method.segment import Point
from accgraal_jax.metrics import Dense, LimitedMemory, Metric
from accgraal_jax.metrics.diagonal import revise_diagonal
from accgraal_jax.solver import survey
from accgraal_jax.solver.gauge import Gauge
from accgraal_jax.solver.probe_survey import MOST_PROBES, random_signs
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import Vector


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
    gauge = Gauge.at(best.x, problem.x0, tol)
    steps = _even_steps(found.unit) if metric is None else metric.diagonal
    unit = jax.tree.map(jnp.sqrt, steps)

    def precondition(r: Vector) -> Vector:
        if problem.penalty is None and isinstance(metric, Dense | LimitedMemory):
            return metric.apply(r)
        return vectors.mul(steps, r)

    def squared(v: Vector) -> Array:
        return vectors.sums(lambda v, u: ((v / u) ** 2,), v, unit)[0]

    def survives(s: _Search) -> Array:
        # A direction escapes notice if v starts with less than this in it: odds of about √this.
        return squared(s.v) > jnp.maximum(tol**2 / 1000, 1e-11)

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
            bend, pull, size = vectors.sums(
                lambda p, Kp, g, u: (p * Kp, p * g, (p / u) ** 2), s.p, Kp, system.pull, unit
            )
            alpha = vectors.ratio(s.energy, bend, 0.0)
            # A move that takes m entries' worth out of v stands for m directions of like
            # curvature, and sees about 1/√m of the error in them.
            pull *= jnp.sqrt(jnp.maximum(1, 2 * alpha**2 * size))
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

        def descend(carry: tuple[Array, _Search, Array]) -> tuple[Array, _Search, Array]:
            count, last, first_energy = carry
            start = begin(last.v, last.newton, last.products)
            fall = jnp.where(count == 0, max(4 * eps, 1e-12), 1e-2).astype(tol.dtype)

            def going(s: _Search) -> Array:
                return survives(s) & (s.energy > fall**2 * start.energy) & (s.products < budget)

            first_energy = jnp.where(count == 0, start.energy, first_energy)
            return count + 1, lax.while_loop(going, iterate, start), first_energy

        # The seed depends on the carry, or for a quadratic XLA would lift the search out.
        signs = random_signs(unit, seed + MOST_PROBES + products)
        noise = system.free(vectors.mul(unit, signs))
        zeros, zero = vectors.scale(0.0, noise), jnp.zeros_like(error)
        passes = 0 * seed, _Search(products, noise, zeros, zeros, zero, zeros, zero), zero
        if tol.dtype == jnp.float32:  # twice more, from the true residual, to shed the rounding
            passes = lax.while_loop(lambda c: (c[0] < 3) & survives(c[1]), descend, passes)
        else:
            passes = descend(passes)
        _, end, first_energy = passes

        # What survives is flat to rounding. Its slope must be too.
        pull, bend = vectors.sums(lambda v, g, r: (v * g, v * r), end.v, system.pull, end.r)
        stiffness = abs(bend) + survey.flat_curvature(tol) * squared(end.v)
        newton = vectors.add_scaled(
            end.newton, jnp.where(survives(end), pull / stiffness, 0), end.v
        )
        error = jnp.maximum(error, gauge.error(system.step(newton), gauge.borrowed(unit)))
        error = jnp.where(end.products < budget, error, jnp.inf)
        if tol.dtype == jnp.float32:
            suspect = survives(end) & (error <= tol)
            least = end.drop / 100 + (2 * eps) ** 2 * first_energy * squared(end.v) / squared(noise)
            level = survey.is_truly_flat(problem, x, system.free(end.v), least, suspect)
            error = jnp.where(level, error, jnp.inf)
        return x, error, end.products

    _, error, products = survey.only_if(wanted, search, (best.x, found.error, 0 * seed))
    return found._replace(error=error, products=found.products + products)


def _even_steps(unit: Vector) -> Vector:
    """About 1/Hᵢᵢ, with one value for most entries: the probes' noise would slow the search."""
    rough = jax.tree.map(lambda u: jnp.where((u > 0) & (u < jnp.inf), u * u, 1), unit)
    typical = jnp.exp(vectors.sums(lambda r: (jnp.log(r),), rough)[0] / vectors.size(rough))
    return revise_diagonal(jax.tree.map(lambda r: jnp.full_like(r, typical), rough), rough)
