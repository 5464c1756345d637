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

# The share of the curvature that must last through a Newton step: 0.70 does for x⁴, 0.63 for eˣ.
PERSISTENCE = 2 / 3


class Findings(NamedTuple):
    unit: Vector  # about 1/√Hᵢᵢ; not finite and positive where nothing was learned
    error: Array  # the largest error of an entry, relative to its scale
    step: Vector  # an estimate of the Newton step
    flat: Array  # whether f has no curvature in some direction
    sharp: Array  # whether rounding is sure to move the Newton step by less than tol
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


def curvature_persists(problem: Problem, best: Point, step: Vector, H: Operator) -> Array:
    """Whether f bends over the whole of a Newton step about as it does at x̄.

    Beside a barrier or high on an exponential it does not, and the step is far below the error.
    """
    end = vectors.sub(best.x, step)
    end = end if problem.penalty is None else problem.penalty.project(end)
    s, y = vectors.sub(end, best.x), vectors.sub(problem.evaluate(end).grad, best.grad)
    bend, expected = vectors.sums(lambda s, y, Hs: (s * y, s * Hs), s, y, H(s))
    return bend >= PERSISTENCE * expected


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
    count if they come out alike under four different roundings, and the curvature is above the
    `least` that an inexact direction would show.
    """
    eps = jnp.finfo(least.dtype).eps

    def derivatives(x: Vector, shift: Array) -> Array:
        nearby = jax.tree.map(lambda x: x * (1 - 8 * eps * shift), x)
        confine = (lambda x: x) if problem.penalty is None else problem.penalty.project
        grad, H = curvature.linearise(jax.grad(problem.smooth), confine(nearby), confine)
        stretch = 1 + shift / 7
        v = vectors.scale(stretch, direction)
        return jnp.stack([vectors.dot(v, H(v)) / stretch**2, vectors.dot(v, grad) / stretch])

    def check(carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        found = lax.map(functools.partial(derivatives, carry[0]), jnp.arange(4, dtype=least.dtype))
        spread = jnp.ptp(found, axis=0) / jnp.min(abs(found), axis=0)
        curved = (spread[0] < 0.1) & (found[0, 0] > least)
        sloping = (spread[1] < 1) & (problem.penalty is None)  # a penalty could cancel the slope
        return carry[0], ~(curved | sloping)

    return only_if(suspect, check, (x, suspect | ~suspect))[1]
