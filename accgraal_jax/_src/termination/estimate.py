"""From a point to its Newton step, its error, and whether f is flat there.

A run sees only the directions that it has moved in. So the Newton system is first solved for a
random vector, which cannot be done without meeting every weak direction. That says how exactly
Newton steps must be solved for, and what is left of the vector is flat. The Newton step is then
taken, and the next one is the error.
"""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled, Separable
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton import krylov, system
from accgraal_jax._src.newton.krylov import Solved, Task
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector, divide, largest, mul, ratio


class Estimate(NamedTuple):
    end: Point  # of the Newton step
    xi: Vector | None  # in ∂h there, if h is coupled
    error: Array  # of `end`, relative to `error_scale`; infinite while a flat direction slopes
    step: Array  # the longer of the two Newton steps, relative to the whole of x; or infinite
    flat: Array  # whether some direction has no curvature, to rounding
    unique: Array  # whether none comes near to that
    downhill: Vector  # along such a direction if its slope is real, as a gradient; or zero
    blurred: Array  # whether its faint curvature or the rest of the gradient could hide that slope
    steady: Array  # whether the Hessian lasts through the step, without which `error` is too low
    noise: Array  # the norm of the scaled gradient's rounding
    flat_part: Vector  # of `travel`
    products: Array


class _Landing(NamedTuple):
    """What is seen at the end of the Newton step."""

    end: Point
    xi: Vector | None
    offset: Vector  # of the next step
    surprise: Vector  # the change of the gradient that the Hessian does not explain
    steady: Array


def error_scale(x: Vector, x0: Vector, u: Vector, tol: Array, coupled: Vector = None) -> Vector:
    """What `tol` is relative to: an entry's own size, plus that of x in the entry's unit.

    An entry that is not `coupled` to any other is a problem of its own. The floors of tol² let a
    minimiser at zero be reached.
    """
    size = jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, x0)
    span, scaled_span = largest(size), largest(divide(size, u))
    whole = jax.tree.map(lambda u: jnp.minimum(span, u * scaled_span), u)
    if coupled is not None:
        whole = jax.tree.map(lambda w, coupled: jnp.where(coupled, w, tol**2 * w), whole, coupled)
    return jax.tree.map(lambda s, w: s + w + jnp.finfo(s.dtype).tiny ** 0.75, size, whole)


def estimate(
    problem: Problem,
    point: Point,
    H: Operator,
    u: Vector,
    metric: Metric,
    travel: Vector,
    tol: Array,
    age: Array,
) -> Estimate:
    """`u` is the Jacobi scaling, and `metric` a preconditioner that need not be any good."""
    eps, flat_curvature = c.eps(tol.dtype), c.flat_curvature(tol.dtype, problem.has_hessian)
    here = system.at(point, H, problem.penalty, u)
    M = here.preconditioner(metric)
    loose = divide(here.scaling, error_scale(point.x, problem.x0, u, tol))

    budget, accuracy = c.BUDGET[0] + c.BUDGET[1] * age, jnp.maximum(c.SOLVE_SHARE * tol, eps)
    random = here.free(vectors.random_signs(u, 16 * age))
    chord, amplified = _each(M, here.rhs, random)

    def gain(probe: Solved) -> Array:
        """How much longer than M makes it a step can be. Where all is flat, that is unknown."""
        return jnp.where(probe.gain > 0, probe.gain, 1)

    def condition(probe: Solved) -> Array:
        """About how much K⁻¹ magnifies noise."""
        return probe.gain / jnp.maximum(probe.products, 1).astype(tol.dtype) * largest(amplified)

    def weights(probe: Solved) -> Vector:
        """Of a scaled step's entries. K is the identity on those that stand alone."""
        if isinstance(problem.penalty, Coupled):
            return loose
        coupled = jax.tree.map(lambda y, Ky: abs(y - Ky) > c.UNCOUPLED, probe.solution, probe.image)
        return divide(here.scaling, error_scale(point.x, problem.x0, u, tol, coupled))

    def newton_task(start: Vector, probe: Solved, accuracy: Array) -> Task:
        return Task(start, vectors.scale(ratio(gain(probe), accuracy, 0.0), weights(probe)), budget)

    def shrink_random(_: list[Solved], landing: _Landing) -> tuple[Task, _Landing]:
        even = jax.tree.map(lambda w: 0 * w + vectors.size(u) ** 0.5 / c.MISS_ODDS, loose)
        return Task(random, even, budget), landing

    def first_step(done: list[Solved], landing: _Landing) -> tuple[Task, _Landing]:
        probe = done[0]
        wanted = jnp.where(probe.flat, jnp.clip(c.FLAT_ACCURACY, eps, accuracy), accuracy)
        # However short the step, it must be solved for, to show whether the Hessian lasts.
        wanted = jnp.minimum(wanted, c.SOLVE_SHARE**2 * gain(probe) * largest(mul(loose, chord)))
        return newton_task(chord, probe, wanted), landing

    def second_step(done: list[Solved], _: _Landing) -> tuple[Task, _Landing]:
        probe, first = done[:2]
        # Where rounding matters, x is also nudged, so that the gradient is sure to round afresh.
        nudge = jnp.where(eps * condition(probe) > c.NEARLY_FLAT, c.SOLVE_SHARE**2 * tol, 0)
        nudge = jnp.where(probe.flat, c.NUDGE * eps, nudge)
        z = vectors.add_scaled(first.solution, nudge, mul(random, divide(point.x, here.scaling)))
        end_x, xi = here.land(vectors.add_scaled(z, (~probe.flat).astype(tol.dtype), first.left))
        end, end_H = problem.expand(end_x)
        there = system.at(end, end_H, problem.penalty, u)

        # K should act as it did on the weak directions, which fill the probe, and on the step.
        share = ratio(2.0, largest(chord), 0.0)
        trial = vectors.add_scaled(probe.solution, share, first.solution)
        K_trial, K_moved = _each(there.K, trial, divide(vectors.sub(end_x, point.x), here.scaling))
        change = vectors.sub(K_trial, vectors.add_scaled(probe.image, share, first.image))
        drift, next_chord = _each(M, change, here.free(there.rhs))
        steady = largest(drift) <= c.HESSIAN_DRIFT
        if isinstance(problem.penalty, Separable):
            steady &= _stays_held(here.held, problem.penalty, end, here.free(there.rhs), u)
        surprise = vectors.sub(vectors.sub(here.rhs, there.rhs), K_moved)
        landing = _Landing(end, xi, there.offset, surprise, steady)
        task = newton_task(next_chord, probe, accuracy)
        return task._replace(budget=jnp.where(probe.finished & first.finished, budget, 0)), landing

    def shrink_travel(done: list[Solved], landing: _Landing) -> tuple[Task, _Landing]:
        start, wanted = here.free(divide(travel, here.scaling)), done[0].flat
        return Task(
            start, vectors.scale(1 / c.MISS_ODDS, loose), jnp.where(wanted, budget, 0)
        ), landing

    xi = point.grad if isinstance(problem.penalty, Coupled) else None
    stages = shrink_random, first_step, second_step, shrink_travel
    blank = _Landing(point, xi, point.x, point.x, jnp.zeros((), bool))
    solves, landing = krylov.solve_in_turn(here.K, M, stages, blank, flat_curvature)
    probe, first, second, receding = solves

    def length(step: Solved, offset: Vector, weights: Vector) -> Array:
        unsolved = jnp.where(step.flat, 0, probe.gain)
        moved = vectors.add_scaled(offset, 1.0, here.free(step.solution))
        entries = jax.tree.map(lambda d, z: abs(d) + unsolved * abs(z), moved, step.left)
        return largest(mul(weights, entries))

    # Where rounding could have made the second step short by luck, the first must be short too.
    step = jnp.maximum(length(first, here.offset, loose), length(second, landing.offset, loose))
    rounding = eps * condition(probe)
    error = jnp.maximum(length(second, landing.offset, weights(probe)), jnp.minimum(step, rounding))
    size = vectors.norm(divide(point.x, here.scaling)) + jnp.sqrt(abs(point.value))
    downhill, blurred, noise = _real_slope(
        M, here.rhs, probe, first, landing.surprise, flat_curvature * size
    )
    finished = probe.finished & first.finished & second.finished
    known = finished & (largest(downhill) == 0) & jnp.isfinite(landing.end.value + error)
    flat_part = mul(here.scaling, receding.left)
    return Estimate(
        end=landing.end,
        xi=landing.xi,
        error=jnp.where(known, error, jnp.inf),
        step=jnp.where(known, step, jnp.inf),
        flat=probe.flat,
        unique=~probe.flat & (rounding <= c.NEARLY_FLAT),
        blurred=blurred,
        downhill=divide(downhill, here.scaling),
        steady=landing.steady,
        noise=noise,
        flat_part=jax.tree.map(lambda v: jnp.where(receding.flat, v, 0), flat_part),
        products=probe.products + first.products + second.products + receding.products + 2,
    )


def _stays_held(held: Vector, penalty: Separable, end: Point, residual: Vector, u: Vector) -> Array:
    """Whether what is left to do in the free entries is too little to release a held one."""
    rounding = c.NOISE_MARGIN * c.eps(end.value.dtype) * largest(divide(end.x, u))
    least = largest(residual) - rounding
    slack = mul(u, penalty.multipliers(end.x, end.grad))
    return (
        largest(jax.tree.map(lambda h, s: jnp.where(h & (s < least), 1.0, 0 * least), held, slack))
        == 0
    )


def _real_slope(
    M: Operator, rhs: Vector, probe: Solved, step: Solved, surprise: Vector, rounding: Array
) -> tuple[Vector, Array, Array]:
    """The estimate's `downhill`, `blurred` and `noise`.

    A slope is real if it comes out alike at both ends of the step. Rounding may push all entries
    the same way, and a direction that is not quite flat picks up some slope from the others.
    """
    # What either solve leaves over is flat. The Newton step's points along the slope, if any.
    along, bend = vectors.where(step.flat, (step.left, step.K_left), (probe.left, probe.K_left))
    scale = jnp.where(step.flat, ratio(1.0, largest(step.left), 0.0), 1)
    along = vectors.scale(scale, vectors.sub(along, M(bend)))  # flatter by one more iteration
    slope, slope_noise, left, noise, yy, yKy, nn = vectors.sums(
        lambda n, r, e, y, Ky: (n * r, n * e, abs(r), abs(e), y * y, y * Ky, n * n),
        *(along, vectors.sub(rhs, step.image), surprise, probe.solution, probe.image),
    )
    tilt = jnp.sqrt(ratio(yy, yKy, 0.0) * probe.curvature / vectors.size(rhs))
    excuse = jnp.where(step.flat, 0, jnp.minimum(tilt, 1 / c.NOISE_MARGIN)) * left
    rounding *= jnp.sqrt(nn)
    sample = abs(slope_noise)
    sample = jnp.where(sample > c.CANCELS * rounding, jnp.maximum(sample, rounding), sample)
    excuse += jnp.minimum(c.NOISE_MARGIN * sample, c.MOST_NOISE * rounding)
    real = (probe.flat | step.flat) & ~(abs(slope) <= excuse)
    blur = c.MOST_NOISE * c.eps(nn.dtype) * largest(rhs) * jnp.sqrt(nn)
    blurred = probe.flat & ((abs(slope_noise) < blur) | (probe.curvature > 0))
    return jax.tree.map(lambda n: jnp.where(real, jnp.sign(slope) * n, 0), along), blurred, noise


def _each(operator: Operator, *inputs: Vector) -> list[Vector]:
    """The operator on several vectors, with one copy of it in the program."""
    outputs = lax.map(operator, jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs))
    return [jax.tree.map(itemgetter(i), outputs) for i in range(len(inputs))]
