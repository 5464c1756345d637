"""From a point to its Newton step, its error, and whether f is flat there.

A run sees only the directions that it has moved in. So the Newton system is first solved for a
random vector, which cannot be done without meeting every weak direction. That says how exactly
Newton steps must be solved for, and what is left of the vector is flat. The Newton step is then
taken, and the next one is the error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton import krylov, system
from accgraal_jax._src.newton.krylov import Solved, Task
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination import noise, weakest
from accgraal_jax._src.termination.landing import Landing, land
from accgraal_jax._src.vectors import Vector, divide, largest, mul, ratio


class Estimate(NamedTuple):
    end: Point  # of the Newton step
    xi: Vector | None  # in ∂h there, if h is coupled
    error: Array  # of `end`, relative to `error_scale`; infinite while a flat direction slopes
    step: Array  # the longer of the two Newton steps, relative to the whole of x; or infinite
    flat: Array  # whether some direction has no curvature, to rounding
    unique: Array  # whether none comes near to that
    faint: Array  # whether one has no more than a tail may have left
    slopes: Array  # whether f has a real slope along such a direction
    noise: Array  # of the slope along the weakest direction, over the size of x
    steady: Array  # whether the Hessian lasts through the step, without which `error` is too low
    contracts: Array  # whether the step cuts the Newton decrement
    surprise: Array  # the norm of the scaled gradient's change that the Hessian does not explain
    scaling: Vector  # of the Newton system
    held: Vector | None
    products: Array
    evaluations: Array


class _Notes(NamedTuple):
    """What the solves hand on."""

    weights: Vector
    landing: Landing


def error_scale(x: Vector, x0: Vector, u: Vector, tol: Array, share: Vector = None) -> Vector:
    """What `tol` is relative to: an entry's own size, plus a `share` of x's in the entry's unit.

    The floors of tol² let a minimiser at zero be reached.
    """
    size = jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, x0)
    span, scaled_span = largest(size), largest(divide(size, u))
    whole = jax.tree.map(lambda u: jnp.minimum(span, u * scaled_span), u)
    if share is not None:
        whole = jax.tree.map(lambda w, share: jnp.clip(share, tol**2, 1) * w, whole, share)
    return jax.tree.map(lambda s, w: s + w + jnp.finfo(s.dtype).tiny ** 0.75, size, whole)


def estimate(
    problem: Problem,
    point: Point,
    H: Operator,
    u: Vector,
    metric: Metric,
    tol: Array,
    age: Array,
    is_averaged: Array | bool = False,
) -> Estimate:
    """`u` is the Jacobi scaling, and `metric` a preconditioner that need not be any good.

    If the point's gradient `is_averaged`, the second step, whose gradient is not, overstates noise.
    """
    eps, flat_curvature = c.eps(tol.dtype), c.flat_curvature(tol.dtype, problem.has_hessian)
    here = system.at(point, H, problem.penalty, u)
    M = here.preconditioner(metric)
    loose = divide(here.scaling, error_scale(point.x, problem.x0, u, tol))
    budget, chord = c.budget(age), M(here.rhs)
    enough = jnp.maximum(c.SOLVE_SHARE * tol, eps)

    def gain(probe: Solved) -> Array:
        """How much longer than M makes it a step can be. Where all is flat, that is unknown."""
        return jnp.where(probe.gain > 0, probe.gain, 1)

    def accuracy(probe: Solved) -> Array:
        return jnp.where(probe.flat, jnp.minimum(c.FLAT_ACCURACY, enough), enough)

    def weigh(probe: Solved) -> Vector:
        """Of a scaled step's entries. One that errs alone is a problem of its own.

        Then K is the identity on it, or a weak direction moves it far more than the others.
        """
        if isinstance(problem.penalty, Coupled):
            return loose
        usual = jnp.sqrt(vectors.dot(probe.solution, probe.solution) / vectors.size(u))

        def share(y: Array, Ky: Array) -> Array:
            return jnp.where(abs(y - Ky) > c.UNCOUPLED, ratio(c.STANDS_OUT * usual, abs(y), 1.0), 0)

        shares = jax.tree.map(share, probe.solution, probe.image)
        return divide(here.scaling, error_scale(point.x, problem.x0, u, tol, shares))

    def newton_task(start: Vector, probe: Solved, weights: Vector, accuracy: Array) -> Task:
        return Task(start, vectors.scale(ratio(gain(probe), accuracy, 0.0), weights), budget)

    def shrink_random(_: list[Solved], notes: _Notes) -> tuple[Task, _Notes]:
        even = jax.tree.map(lambda w: 0 * w + 1 / c.MISS_ODDS, loose)
        # The same in every test of a run, or a miss would come in the end.
        return Task(here.free(vectors.random_signs(u, 0 * age)), even, budget, True), notes

    def first_step(done: list[Solved], notes: _Notes) -> tuple[Task, _Notes]:
        probe = done[0]
        notes = notes._replace(weights=weigh(probe))
        # However short the step, it must be solved for, to show whether the Hessian lasts.
        share = c.SOLVE_SHARE**2 * gain(probe) * largest(mul(loose, chord))
        return newton_task(chord, probe, notes.weights, jnp.minimum(accuracy(probe), share)), notes

    def second_step(done: list[Solved], notes: _Notes) -> tuple[Task, _Notes]:
        probe, first = done[:2]
        z = vectors.add_scaled(first.solution, (~probe.flat).astype(tol.dtype), first.left)
        # K should act as it did on the weak directions, which fill the probe, and on the step.
        trial = vectors.add_scaled(probe.solution, ratio(2.0, largest(chord), 0.0), first.solution)
        landing = land(problem, here, M, u, z, trial)
        task = newton_task(M(landing.rhs), probe, notes.weights, accuracy(probe))
        task = task._replace(budget=jnp.where(probe.finished & first.finished, budget, 0))
        return task, notes._replace(landing=landing)

    stages = shrink_random, first_step, second_step
    blank = _Notes(loose, Landing.blank(point, problem.penalty))
    solves, (weights, landing) = krylov.solve_in_turn(here.K, M, stages, blank, flat_curvature)
    probe, first, second = solves
    weak = weakest.examine(problem, here, M, landing, solves, accuracy(probe), age)

    def length(step: Solved, offset: Vector, weights: Vector) -> Array:
        unsolved = jnp.where(step.flat, 0, probe.gain)
        moved = vectors.add_scaled(offset, 1.0, here.free(step.solution))
        entries = jax.tree.map(lambda d, z: abs(d) + unsolved * abs(z), moved, step.left)
        return largest(mul(weights, entries))

    # The weakest direction is held to the size of the entries that it moves.
    own = error_scale(point.x, problem.x0, u, tol, jax.tree.map(lambda _: 0.0, u))
    squared, reach = vectors.sums(
        lambda d, own, u: (d * d, abs(d) * own / u), weak.step, own, here.scaling
    )
    error = jnp.maximum(length(second, landing.offset, weights), ratio(squared, reach, 0.0))
    taken = length(first, here.offset, loose)
    quieter = jnp.maximum(error / c.AVERAGED**0.5, c.HESSIAN_DRIFT * taken)
    error = jnp.where(is_averaged, quieter, error)
    step = jnp.maximum(taken, length(second, landing.offset, loose))
    step = jnp.maximum(step, largest(mul(loose, weak.step)))
    near = (jnp.minimum(error, step) <= tol) | is_averaged
    if isinstance(problem.penalty, Coupled):
        hidden, looks = noise.in_prox(here, weak.curvature), jnp.int32(0)
    else:
        hidden, looks = noise.in_faint_entries(problem, here, landing.end, loose, tol, near)
    error, step = jnp.maximum(error, hidden), jnp.maximum(step, hidden)
    finished = probe.finished & first.finished & second.finished
    known = finished & ~weak.slopes & jnp.isfinite(landing.end.value + error)
    decrements = vectors.dot(here.rhs, first.solution), vectors.dot(landing.rhs, second.solution)
    unexplained = vectors.sub(vectors.sub(here.rhs, first.image), landing.rhs)
    return Estimate(
        end=weak.end,
        xi=weak.xi,
        error=jnp.where(known, error, jnp.inf),
        step=jnp.where(known, step, jnp.inf),
        flat=probe.flat,
        unique=eps <= c.NEARLY_FLAT * weak.curvature,
        faint=weak.curvature <= flat_curvature**c.FADED,
        slopes=weak.slopes,
        noise=weak.noise,
        steady=landing.steady,
        contracts=finished & (decrements[1] < c.PROGRESS * decrements[0]),
        surprise=vectors.norm1(unexplained),
        scaling=here.scaling,
        held=here.held,
        products=sum(solve.products for solve in solves) + landing.products + looks + 1,
        evaluations=weak.evaluations + looks + 1,
    )
