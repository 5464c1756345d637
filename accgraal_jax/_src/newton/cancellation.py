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
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector

_FACTORS = 1, 0.87, 0.7, 0.57


class Cancelled(NamedTuple):
    terms: Vector  # the size Tᵢ of the terms of Hᵢᵢ, if entry i seems ignored, or else zero
    products: Array  # with the Hessian, and backward passes

    def flatten(self, u: Vector, D: Vector) -> Vector:
        """Make those entries flat in the Jacobi scaling u, if the Hessian's diagonal D agrees."""

        def one(u: Array, D: Array, terms: Array) -> Array:
            is_lost = c.eps(D.dtype) ** c.LOST * terms > D
            return jnp.where(is_lost, lax.rsqrt(terms) / c.NOISE_MARGIN, u)

        return jax.tree.map(one, u, D, self.terms)


def measure(problem: Problem, x: Vector) -> Cancelled:
    none = follow(Cancelled(vectors.scale(0.0, x), jnp.int32(0)), x)
    if not problem.has_hessian:  # nor, then, is the gradient's arithmetic in JAX's hands
        return none
    dtype, backward = vectors.real_dtype(x), jax.vjp(problem.smooth, x)[1]
    eps = c.eps(dtype)
    slopes, noise = _with_rounding(lambda t: backward(t)[0], x)
    level = jax.tree.map(lambda g, noise: g <= c.LEVEL * noise, slopes, noise)

    def by_products(_: Cancelled) -> Cancelled:
        """Row i of Hv is off by about eps·√Tᵢ·S, with S = maxⱼ √Tⱼ|vⱼ|."""
        # A raw year's curvature may be lost too, but its coupling to the others is not.
        weights = jax.tree.map(lambda level: jnp.where(level, eps**0.5, 1).astype(dtype), level)
        H, v = problem.expand(x)[1], vectors.mul(weights, vectors.random_signs(x, jnp.int32(0)))
        rows, noise = _with_rounding(lambda t: H(vectors.scale(t, v)), x)
        sizes = jax.tree.map(lambda row, noise: jnp.maximum(row, noise / eps), rows, noise)
        squared = vectors.largest(vectors.mul(sizes, v))

        def terms(level: Array, row: Array, size: Array) -> Array:
            return jnp.where(level & (row <= c.LEVEL * eps * size), size * (size / squared), 0)

        return Cancelled(jax.tree.map(terms, level, rows, sizes), none.products + 2 * len(_FACTORS))

    wanted = vectors.sums(lambda _, level: (level,), x, level)[0] > 0
    return only_if(wanted, by_products, none._replace(products=none.products + len(_FACTORS)))


def _with_rounding(linear: Callable[[Array], Vector], x: Vector) -> tuple[Vector, Vector]:
    """The magnitudes of linear(1)'s entries, and of their rounding."""
    factors = follow(jnp.array(_FACTORS, vectors.real_dtype(x)), x)
    seen = lax.map(lambda t: vectors.scale(1 / t, linear(t)), factors)
    return jax.tree.map(lambda s: abs(s[0]), seen), jax.tree.map(lambda s: jnp.ptp(s, 0), seen)
