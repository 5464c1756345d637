"""From a point to its Newton step, its error, and whether f is flat there.

A run sees only the directions that it has moved in. So the Newton system is first solved for a
random vector, which cannot be done without meeting every weak direction. That says how exactly
the Newton step must be solved for, and what is left of the vector is flat.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton import krylov, system
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector, divide, largest, mul, ratio


class Estimate(NamedTuple):
    end: Point  # of the Newton step
    xi: Vector | None  # in ∂h there, if h is coupled
    error: Array  # of `end`, relative to `error_scale`; infinite while a flat direction slopes
    flat: Array  # whether some direction has no curvature, to rounding
    steady: Array  # whether the Hessian lasts through the step, without which `error` is too low
    noise: Array  # the norm of the scaled gradient's rounding
    flat_part: Vector  # of `travel`
    products: Array


def error_scale(x: Vector, x0: Vector, u: Vector, tol: Array) -> Vector:
    """What `tol` is relative to: an entry's own size, plus that of x in the entry's unit.

    The floor from the start lets a minimiser at zero be reached.
    """
    size = jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, x0)
    span, scaled_span = largest(size), largest(divide(size, u))
    tiny = jnp.finfo(span.dtype).tiny ** 0.75
    least = jnp.clip(c.BORROWED_ROUNDINGS * c.eps(span.dtype) / tol, c.LEAST_BORROWED, 1)

    def scale(size: Array, u: Array) -> Array:
        whole = jnp.minimum(span, u * scaled_span)
        return size + jnp.clip(size, least * whole, whole) + tiny

    return jax.tree.map(scale, size, u)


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
    weights = divide(here.scaling, error_scale(point.x, problem.x0, u, tol))

    def relative(z: Vector) -> Array:
        return largest(mul(weights, z))

    # One loop does three solves, so that the program holds one copy of the Hessian product.
    def solve(last: tuple[Array, Array], task: tuple[Array, Vector]) -> tuple[tuple, krylov.Solved]:
        (gain, flat), (number, start) = last, task
        accuracy = jnp.maximum(jnp.where(flat, c.FLAT_ACCURACY, c.SOLVE_SHARE * tol), eps)
        factor = jnp.where(number == 1, gain / accuracy, 1 / c.MISS_ODDS)
        even = vectors.size(start) ** 0.5
        wanted = jax.tree.map(lambda w: factor * jnp.where(number == 0, even, w), weights)
        budget = jnp.where((number < 2) | flat, c.BUDGET[0] + c.BUDGET[1] * age, 0)
        solved = krylov.solve(here.K, M, start, wanted, flat_curvature, budget)
        return vectors.where(number == 0, (solved.gain, solved.flat), last), solved

    random, chord = here.free(vectors.random_signs(u, 16 * age)), M(here.rhs)
    starts = random, chord, here.free(divide(travel, here.scaling))
    tasks = jnp.arange(3), jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
    zero = jnp.zeros_like(largest(chord))
    solves = lax.scan(solve, (zero, zero > 0), tasks)[1]
    probe, newton, receding = (jax.tree.map(lambda a, i=i: a[i], solves) for i in range(3))

    # Where f is flat, x is also nudged, so that the gradient there is sure to round afresh.
    nudge = jax.tree.map(lambda r, x, u: c.NUDGE * eps * r * x / u, random, point.x, here.scaling)
    end_x, xi = here.land(vectors.add_scaled(newton.solution, probe.flat.astype(tol.dtype), nudge))
    end, end_H = problem.expand(end_x)
    there = system.at(end, end_H, problem.penalty, u)

    # K should act as it did on the weak directions, which fill the probe, and on the step.
    share = ratio(2.0, largest(chord), 0.0)
    trial = vectors.add_scaled(probe.solution, share, newton.solution)
    moved = divide(vectors.sub(end_x, point.x), here.scaling)
    K_trial, K_moved = _each(there.K, trial, moved)
    change = vectors.sub(K_trial, vectors.add_scaled(probe.image, share, newton.image))
    drift, next_chord = _each(M, change, here.free(there.rhs))
    surprise = vectors.sub(vectors.sub(here.rhs, there.rhs), K_moved)

    # What either solve leaves over is flat. The Newton step's points along the slope, if any.
    left = vectors.sub(here.rhs, newton.image)
    along = vectors.scale(ratio(1.0, largest(newton.left), 0.0), newton.left)
    along = vectors.where(newton.flat, along, probe.left)

    def terms(y: Array, Ky: Array, n: Array, r: Array, next_r: Array, e: Array) -> tuple[Array, ...]:
        return y * y, y * Ky, y * next_r, n * r, n * e, abs(r), abs(e)

    yy, yKy, next_pull, slope, slope_noise, left_size, noise = vectors.sums(
        terms, probe.solution, probe.image, along, left, there.rhs, surprise
    )
    condition = ratio(yy, yKy, 0.0)
    step = relative(vectors.add_scaled(here.offset, 1.0, here.free(newton.solution)))
    step += jnp.where(newton.flat, 0, probe.gain * relative(newton.left))
    # The next step bounds the error too, unless rounding could have made it short by luck.
    next_step = probe.gain * relative(next_chord) + relative(there.offset)
    weakest = ratio(abs(next_pull), yKy, 0.0) * relative(probe.solution)
    error = jnp.maximum(jnp.minimum(step, next_step + eps * condition), weakest)

    # A slope along a flat direction must be noise, or an effect of the direction's inaccuracy.
    rounding = c.NOISE_MARGIN * jnp.where(step <= tol, abs(slope_noise), 0)
    tilt = jnp.where(newton.flat, 0, jnp.sqrt(condition * probe.curvature)) / vectors.size(u) ** 0.5
    excuse = rounding + jnp.minimum(tilt, 1 / c.NOISE_MARGIN) * left_size
    sloping = (probe.flat | newton.flat) & (abs(slope) > excuse)
    known = probe.finished & newton.finished & ~sloping & jnp.isfinite(end.value + error)
    flat_part = mul(here.scaling, receding.left)
    return Estimate(
        end=end,
        xi=xi,
        error=jnp.where(known, error, jnp.inf),
        flat=probe.flat,
        steady=largest(drift) <= c.HESSIAN_DRIFT,
        noise=noise,
        flat_part=jax.tree.map(lambda v: jnp.where(receding.flat, v, 0), flat_part),
        products=jnp.sum(solves.products, dtype=jnp.int32) + 2,
    )


def _each(operator: Operator, *inputs: Vector) -> list[Vector]:
    """The operator on several vectors, with one copy of it in the program."""
    outputs = lax.map(operator, jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs))
    return [jax.tree.map(lambda a, i=i: a[i], outputs) for i in range(len(inputs))]
