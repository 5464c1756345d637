"""Surveys: a look at the curvature at x̄ that does not depend on the path taken.

A run sees only the directions that it has moved in, so its own estimate of its error can be
far too small. A survey measures the error afresh, and gives the metric what it finds.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method.segment import Point
from accgraal_jax.solver import curvature
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.problem import Problem
from accgraal_jax.vectors import Vector

T = TypeVar("T")


class Findings(NamedTuple):
    unit: Vector  # about 1/√Hᵢᵢ; not finite and positive where nothing was learned
    error: Array  # the largest error of an entry, relative to its scale
    flat: Array  # whether f has no curvature in some direction
    inverse: Array | None  # H⁻¹, if H was formed
    products: Array | int


class NewtonSystem(NamedTuple):
    """The Newton step is offset + free(K⁻¹ pull)."""

    K: Operator
    pull: Vector
    free: Operator
    offset: Vector

    def step(self, solution: Vector) -> Vector:
        return vectors.add_scaled(self.offset, 1.0, self.free(solution))


def hessian_at(problem: Problem, x: Vector) -> Operator:
    """Second derivatives that are not finite, as for |z|² or |x|^1.5 at zero, count as zero."""
    confine = (lambda x: x) if problem.penalty is None else problem.penalty.project
    H = curvature.linearise(jax.grad(problem.smooth), x, confine)[1]
    return lambda v: jax.tree.map(lambda h: jnp.where(jnp.isfinite(h), h, 0), H(v))


def newton_system(problem: Problem, best: Point, H: Operator, steps: Vector) -> NewtonSystem:
    if problem.penalty is None:
        return NewtonSystem(H, best.grad, lambda v: v, jax.tree.map(jnp.zeros_like, best.x))
    steps, prox = problem.penalty.admit(steps), problem.penalty.prox
    descended = vectors.sub(best.x, vectors.mul(steps, best.grad))
    landing, P = curvature.linearise(lambda v: prox(v, steps), descended)
    b = vectors.sub(best.x, landing)
    pull = P(vectors.sub(vectors.divide(b, steps), H(b)))
    return NewtonSystem(curvature.reduced_hessian(H, P, steps), pull, P, b)


def magnitude(problem: Problem, x: Vector, tol: Array) -> Vector:
    """|x|, with a floor from the start so that a minimiser at zero can be reached."""
    return jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, problem.x0)


def own_scale(problem: Problem, size: Vector, exacting: Array) -> Vector:
    """The most scale that an entry may borrow from the others: at first, little beyond its own."""
    span = vectors.largest(size)

    def limit(size: Array, x0: Array) -> Array:
        return jnp.where(exacting, jnp.minimum(span, 3 * size + abs(x0) / 10), span)

    return jax.tree.map(limit, size, problem.x0)


def relative_error(step: Vector, size: Vector, unit: Vector, limit: Vector) -> Array:
    """Judge each entry against its own size plus, up to `limit`, the size of x in its unit."""
    scaled_span = vectors.largest(vectors.divide(size, unit))

    def error(step: Array, size: Array, unit: Array, limit: Array) -> Array:
        return jnp.where(step == 0, 0, step / (size + jnp.minimum(limit, unit * scaled_span)))

    return vectors.largest(jax.tree.map(error, step, size, unit, limit))


def flat_curvature(tol: Array) -> Array:
    """The curvature, on a unit diagonal, to assume where there is none.

    With it, a gradient that is only noise gives a step below tol.
    """
    noise = 3.6e-6 if tol.dtype == jnp.float32 else 1.5e-14  # some tens of roundings
    return jnp.minimum(noise / tol, 1)


def only_if(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`lax.cond` that, under `vmap`, costs nothing when no lane takes the branch."""

    def once(carry: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier keeps XLA from lifting the work out of the loop, where it would always run.
        pending, value = lax.optimization_barrier(carry)
        return ~pending, change(value)

    return lax.while_loop(lambda carry: carry[0], once, (condition, value))[1]


def is_truly_flat(
    problem: Problem, x: Vector, direction: Vector, least: Array, suspect: Array
) -> Array:
    """Whether f is level along a `suspect` direction whose curvature was lost in rounding.

    Derivatives taken along the direction itself can be far more accurate than the Hessian. They
    count if they come out the same, three times, under different roundings, and the curvature
    is above the `least` that an inexact direction would show. Only float32 needs this: in
    float64, it takes a condition number past 1e14 to look flat.
    """

    def derivatives(x: Vector, shift: Array) -> Array:
        nearby = jax.tree.map(lambda x: x * (1 - 1e-5 * shift), x)
        confine = (lambda x: x) if problem.penalty is None else problem.penalty.project
        grad, H = curvature.linearise(jax.grad(problem.smooth), confine(nearby), confine)
        stretch = 1 + shift / 7
        v = vectors.scale(stretch, direction)
        return jnp.stack([vectors.dot(v, H(v)) / stretch**2, vectors.dot(v, grad) / stretch])

    def check(carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        found = lax.map(functools.partial(derivatives, carry[0]), jnp.arange(3, dtype=least.dtype))
        steady = jnp.ptp(found, axis=0) < 0.1 * abs(found[0])
        # With a penalty, f alone need not be level.
        return carry[0], ~(
            steady[0] & (found[0, 0] > least) | steady[1] & (problem.penalty is None)
        )

    return only_if(suspect, check, (x, suspect | ~suspect))[1]
