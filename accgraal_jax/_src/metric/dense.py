"""The dense inverse-BFGS metric, for few unknowns."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax._src import precision, vectors
from accgraal_jax._src.metric.diagonal import Secant, learn_diagonal, revise_diagonal
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Vector, ravel


class Dense(Saved):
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
        My = precision.times(M, y)
        yMy = jnp.sum(y * My)
        # BFGS is slow to mend a metric that is too small, so scale it up first.
        growth = jnp.where(pair.unscaled, 1 / yMy, jnp.clip(pair.stiffness, 1, 1e3))
        growth = jnp.where(pair.usable & (yMy > 0), growth, 1)
        half = (1 + growth * yMy) / 2 * s - growth * My
        matrix = growth * M + (jnp.outer(s, half) + jnp.outer(half, s))
        matrix = jnp.where(pair.forget, _as_matrix(self.diagonal), matrix)
        return self.replace(diagonal=learn_diagonal(self.diagonal, pair), matrix=matrix)

    def reset(self, diagonal: Vector) -> Self:
        return self.replace(diagonal=diagonal, matrix=_as_matrix(diagonal))

    def revise(self, estimate: Vector) -> Self:
        """Take in an independent estimate of the diagonal."""
        diagonal = revise_diagonal(self.diagonal, estimate)
        raised = jnp.maximum(ravel(diagonal) - ravel(self.diagonal), 0)
        return self.replace(diagonal=diagonal, matrix=self.matrix + jnp.diag(raised))

    def apply(self, v: Vector) -> Vector:
        flat, unravel = ravel_pytree(v)
        return unravel(precision.times(self.matrix, flat))

    def restrict(self, held: Vector) -> Self:
        """The inverse of M⁻¹'s block for the entries that are not held."""

        def eliminate(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            M, left = carry
            k = jnp.argmax(left)
            return _without(M, k)[0], left & (jnp.arange(len(M)) != k)

        start = self.matrix, ravel(held)
        return self.replace(matrix=lax.while_loop(lambda c: jnp.any(c[1]), eliminate, start)[0])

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
            M, pivot = _without(M, jnp.argmin(fractions))
            free = free & ~k
            rest = jnp.where(
                free, (1 - fraction) * (rest - pivot * jnp.sum(jnp.where(k, rest, 0))), 0
            )
            return M, d, rest, free, room(d, rest, free)

        d, rest, free = 0 * r, -precision.times(self.matrix, jnp.where(held, 0, r)), r == r
        start: tuple[Array, ...] = (self.matrix, d, rest, free, room(d, rest, free))
        _, d, rest, _, _ = lax.while_loop(lambda carry: jnp.min(carry[-1]) < 1, pin, start)
        return unravel(d + rest)


def _as_matrix(diagonal: Vector) -> Array:
    entries = ravel(diagonal)
    return jnp.eye(entries.size, dtype=entries.dtype) * entries[None, :]


def _without(M: Array, k: Array) -> tuple[Array, Array]:
    """M's Schur complement on entry k, and how the other entries follow that one."""
    index = jnp.arange(len(M))
    column = M[k, index]  # XLA would redo a plain slice for each entry of the product
    pivot = vectors.ratio(column, jnp.sum(jnp.where(index == k, column, 0)), 0.0)
    return M - jnp.outer(pivot, column), pivot
