"""Entries that f ignores only because terms cancel, such as the intercept of a Cox model.

Their slope and curvature are pure rounding, which the Jacobi scaling would make look as real as any
other. A linear map shows its rounding when its argument is rescaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow, only_if
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector


class Cancelled(NamedTuple):
    terms: Vector  # the size Tᵢ of the terms of Hᵢᵢ, if entry i seems ignored, or else zero
    products: Array  # with the Hessian, and backward passes

    def flatten(self, u: Vector, D: Vector) -> Vector:
        """Make those entries flat in the Jacobi scaling u, if the Hessian's diagonal D agrees."""

        def one(u: Array, D: Array, terms: Array) -> Array:
            is_lost = c.eps(D.dtype) ** c.LOST * terms > D
            return jnp.where(is_lost, lax.rsqrt(terms) / c.NOISE_MARGIN, u)

        return jax.tree.map(one, u, D, self.terms)


def evaluate(problem: Problem, x: Vector) -> tuple[Point, Cancelled]:
    """The evaluation at x, and what cancels there, from one forward pass."""
    value, backward = jax.vjp(problem.smooth, x)
    point = Point(x=x, value=value, grad=backward(jnp.ones_like(value))[0])
    if not problem.has_hessian:  # nor, then, is the gradient's arithmetic in JAX's hands
        return point, Cancelled(vectors.scale(0.0, x), jnp.int32(0))
    eps = c.eps(value.dtype)
    noise, passes = _rounding(lambda t: backward(t)[0], point.grad)
    level = jax.tree.map(lambda g, noise: abs(g) <= c.LEVEL * noise, point.grad, noise)

    def by_products(carry: tuple[Vector, Cancelled]) -> tuple[Vector, Cancelled]:
        """Row i of Hv is off by about eps·√Tᵢ·S, with S = maxⱼ √Tⱼ|vⱼ|."""
        x = carry[0]
        H = problem.expand(x)[1]
        v, rows = _strongest_coupling(H, level, x)
        noise, products = _rounding(lambda t: H(vectors.scale(t, v)), rows)
        sizes = jax.tree.map(lambda row, noise: jnp.maximum(abs(row), noise / eps), rows, noise)
        squared = vectors.largest(vectors.mul(sizes, v))

        def terms(level: Array, row: Array, size: Array) -> Array:
            is_lost = level & (abs(row) < c.NOISE_MARGIN * eps * size)
            return jnp.where(is_lost, size * (size / squared), 0)

        return x, Cancelled(jax.tree.map(terms, level, rows, sizes), passes + 2 + products)

    wanted = vectors.sums(lambda _, level: (level,), x, level)[0] > 0
    none = follow((x, Cancelled(vectors.scale(0.0, x), passes)), x)
    return point, only_if(wanted, by_products, none)[1]


def _strongest_coupling(H: Operator, level: Vector, like: Vector) -> tuple[Vector, Vector]:
    """v and Hv, where the other entries of v all pull one way on the `level` ones.

    A raw year's curvature may be lost too, but its coupling to the others is not. A first product,
    with the others at zero, shows the signs.
    """
    faint = c.eps(vectors.real_dtype(like)) ** 0.5
    own = vectors.scale(faint, vectors.random_signs(like, jnp.int32(0)))

    def turn(count: Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        others = jax.tree.map(lambda row: jnp.copysign(count.astype(row.dtype), row), carry[1])
        v = jax.tree.map(jnp.where, level, own, others)
        return v, H(v)

    return lax.fori_loop(jnp.int32(0), jnp.int32(2), turn, follow((own, own), like))


def _rounding(linear: Callable[[Array], Vector], first: Vector) -> tuple[Vector, Array]:
    """How far linear(t)/t strays from its `first` value, and the samples taken."""

    def sample(carry: tuple[Vector, Array]) -> tuple[Vector, Array]:
        noise, count = carry
        t = c.RESCALING ** (1 + count).astype(vectors.real_dtype(first))
        change = vectors.add_scaled(first, -1 / t, linear(t))
        return jax.tree.map(lambda a, b: jnp.maximum(a, abs(b)), noise, change), count + 1

    def going(carry: tuple[Vector, Array]) -> Array:
        noise, count = carry
        doubts = vectors.sums(lambda g, noise: (abs(g) < c.CLEAR * noise,), first, noise)[0]
        return (count < c.LEAST_SAMPLES) | ((doubts > 0) & (count < c.SAMPLES))

    return lax.while_loop(going, sample, follow((vectors.scale(0.0, first), jnp.int32(0)), first))
