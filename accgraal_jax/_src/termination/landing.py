"""What is seen at the end of a Newton step."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.method.penalty import Coupled, Penalty, Separable
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton import system
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector, largest


class Landing(NamedTuple):
    z: Vector  # the step, in the Newton system's variables
    end: Point
    xi: Vector | None
    rhs: Vector  # of the next step
    offset: Vector  # and its offset
    steady: Array  # whether the Hessian and the held entries are as they were
    products: Array

    @classmethod
    def blank(cls, point: Point, penalty: Penalty | None) -> Self:
        x, xi = point.x, point.grad if isinstance(penalty, Coupled) else None
        return cls(x, point, xi, x, x, jnp.zeros((), bool), jnp.int32(0))


def land(
    problem: Problem, here: NewtonSystem, M: Operator, u: Vector, z: Vector, trial: Vector
) -> Landing:
    """Take the step z. `trial` should have a part of about unit size in every direction."""
    x, xi = here.land(z)
    end, H = problem.expand(x)
    there = system.at(end, H, problem.penalty, u)
    rhs = here.free(there.rhs)
    steady, turns = _shrinks(lambda v: M(vectors.sub(there.K(v), here.K(v))), trial)
    if isinstance(problem.penalty, Separable):
        steady &= _stays_held(here.held, problem.penalty, end, rhs, u)
    return Landing(z, end, xi, rhs, there.offset, steady, 2 * turns)


class Beyond(NamedTuple):
    """A point past a landing, and what changes on the way, in the Newton system's variables."""

    point: Point
    xi: Vector | None
    s: Vector  # x
    y: Vector  # the slope
    z: Vector  # what K acts on: x, or the prox's input if h is coupled


def look_beyond(problem: Problem, here: NewtonSystem, landing: Landing, shift: Vector) -> Beyond:
    x, xi = here.land(vectors.add_scaled(landing.z, 1.0, shift))
    point, u = problem.evaluate(x), here.scaling
    s = vectors.divide(vectors.sub(x, landing.end.x), u)
    y = vectors.mul(u, vectors.sub(point.grad, landing.end.grad))
    if xi is None:
        return Beyond(point, xi, s, y, s)
    turned = vectors.mul(u, vectors.sub(xi, landing.xi))
    return Beyond(point, xi, s, *(vectors.add_scaled(v, 1.0, turned) for v in (y, s)))


def _shrinks(change: Operator, trial: Vector) -> tuple[Array, Array]:
    """Power iteration on the Hessian's relative change. Also returns the turns taken.

    One turn shows a change that a few entries share. Further turns show one that is spread thin.
    """

    def turn(carry: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        v, turns = change(carry[0]), carry[2] + 1
        size = largest(v)
        return v, size <= c.HESSIAN_DRIFT ** turns.astype(size.dtype), turns

    def going(carry: tuple[Vector, Array, Array]) -> Array:
        v, shrinks, turns = carry
        return shrinks & ((turns == 0) | (vectors.dot(v, v) > c.NO_DRIFT**2))

    start = follow((trial, jnp.bool(True), jnp.int32(0)), trial)
    return lax.while_loop(going, turn, start)[1:]


def scaled_multipliers(penalty: Separable, end: Point, u: Vector) -> tuple[Vector, Array]:
    """How firmly each entry is held, and how much of that may be rounding."""
    rounding = c.NOISE_MARGIN * c.eps(end.value.dtype) * largest(vectors.divide(end.x, u))
    return vectors.mul(u, penalty.multipliers(end.x, end.grad)), rounding


def _stays_held(held: Vector, penalty: Separable, end: Point, residual: Vector, u: Vector) -> Array:
    """Whether what is left to do in the free entries is too little to release a held one."""
    slack, rounding = scaled_multipliers(penalty, end, u)
    least = largest(residual) - rounding
    released = jax.tree.map(lambda h, s: (h & (s < least)).astype(s.dtype), held, slack)
    return largest(released) == 0
