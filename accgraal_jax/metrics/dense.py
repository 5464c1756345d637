"""The dense inverse-BFGS metric, for few unknowns."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax import vectors
from accgraal_jax.metrics.diagonal import Secant, learn_diagonal, revise_diagonal
from accgraal_jax.records import Record
from accgraal_jax.vectors import Vector, ravel


class Dense(Record):
    """M = matrix, over the ravelled unknowns."""

    diagonal: Vector
    matrix: Array

    @classmethod
    def empty(cls, x: Vector) -> Self:
        matrix = jnp.eye(vectors.size(x), dtype=vectors.real_dtype(x))
        return cls(diagonal=jax.tree.map(jnp.ones_like, x), matrix=matrix)

    def learn(self, pair: Secant) -> Self:
        s, y = ravel(pair.s), ravel(pair.y)
        M = self.matrix
        My = vectors.times(M, y)
        yMy = jnp.sum(y * My)
        # BFGS is slow to mend a metric that is too small, so scale it up first.
        growth = jnp.where(pair.unscaled, 1 / yMy, jnp.clip(pair.stiffness, 1, 1e3))
        growth = jnp.where(pair.usable & (yMy > 0), growth, 1)
        half = (1 + growth * yMy) / 2 * s - growth * My
        matrix = growth * M + (jnp.outer(s, half) + jnp.outer(half, s))
        plain = jnp.eye(s.size, dtype=s.dtype) * ravel(self.diagonal)[None, :]
        matrix = jnp.where(pair.forget, plain, matrix)
        return self.replace(diagonal=learn_diagonal(self.diagonal, pair), matrix=matrix)

    def revise(self, estimate: Vector) -> Self:
        """Take in an independent estimate of the diagonal."""
        diagonal = revise_diagonal(self.diagonal, estimate)
        raised = jnp.maximum(ravel(diagonal) - ravel(self.diagonal), 0)
        return self.replace(diagonal=diagonal, matrix=self.matrix + jnp.diag(raised))

    def apply(self, v: Vector) -> Vector:
        flat, unravel = ravel_pytree(v)
        return unravel(vectors.times(self.matrix, flat))

    def descend_within(self, slope: Vector, lower: Vector, upper: Vector) -> Vector:
        """A move d in [lower, upper] that lowers the model ⟨slope, d⟩ + ½⟨d, M⁻¹d⟩.

        It heads for the model's minimiser and pins each variable that reaches a limit.
        """
        r, unravel = ravel_pytree(slope)
        low, high = ravel(lower), ravel(upper)
        index = jnp.arange(r.size)
        held = ((low == 0) & (r >= 0)) | ((high == 0) & (r <= 0))

        def room(d: Array, rest: Array, free: Array) -> Array:
            """The fraction of the remaining move at which each variable must stop."""
            fraction = (jnp.where(rest > 0, high, low) - d) / rest
            fraction = jnp.where(held, -1, jnp.where(rest == 0, jnp.inf, jnp.maximum(fraction, 0)))
            return jnp.where(free, fraction, jnp.inf)

        def pin(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            M, d, rest, free, fractions = carry
            k = index == jnp.argmin(fractions)
            fraction = jnp.maximum(jnp.min(fractions), 0)
            d = jnp.where(k & ~held, jnp.where(rest > 0, high, low), d + fraction * rest)
            column = M[jnp.argmin(fractions)]
            pivot = vectors.ratio(column, jnp.sum(jnp.where(k, column, 0)), 0.0)
            free = free & ~k
            rest = jnp.where(
                free, (1 - fraction) * (rest - pivot * jnp.sum(jnp.where(k, rest, 0))), 0
            )
            return M - jnp.outer(pivot, column), d, rest, free, room(d, rest, free)

        d, rest, free = 0 * r, -vectors.times(self.matrix, jnp.where(held, 0, r)), r == r
        start: tuple[Array, ...] = (self.matrix, d, rest, free, room(d, rest, free))
        _, d, rest, _, _ = lax.while_loop(lambda carry: jnp.min(carry[-1]) < 1, pin, start)
        return unravel(d + rest)
