"""The limited-memory BFGS metric in compact form, for many unknowns."""

import operator
from dataclasses import fields
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from accgraal_jax._src import precision, vectors
from accgraal_jax._src.metric.diagonal import Secant, learn_diagonal, revise_diagonal
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Vector

_UNROLLED = 4  # so few rows go faster as elementwise work, which fuses with its neighbours


class LimitedMemory(Saved):
    """M = (I - SᵀR⁻ᵀY) D (I - YᵀR⁻¹S) + SᵀR⁻ᵀR⁻¹S.

    The rows of S and Y are a ring of recent pairs, D is the diagonal, and R holds ⟨sᵢ, yⱼ⟩
    for i no newer than j.
    """

    diagonal: Vector
    S: Vector
    Y: Vector
    R_inverse: Array
    last: tuple[Vector, Vector]  # the newest rows; reading them from the ring would copy it
    newest: Array

    @classmethod
    def empty(cls, x: Vector, memory: int) -> Self:
        def rows() -> Vector:
            return jax.tree.map(
                lambda x: jnp.broadcast_to(jnp.zeros_like(x), (memory, *x.shape)), x
            )

        return cls(
            diagonal=jax.tree.map(jnp.ones_like, x),
            S=rows(),
            Y=rows(),
            R_inverse=jnp.zeros((memory, memory), vectors.real_dtype(x)),
            last=jax.tree.map(jnp.zeros_like, (x, x)),
            newest=jnp.zeros((), jnp.int32),
        )

    def learn(self, pair: Secant) -> Self:
        memory = len(self.R_inverse)
        pair = self._conjugate(pair)
        s, y = pair.s, pair.y
        slot = (self.newest + 1) % memory

        def store(rows: Array, new: Array) -> Array:
            return lax.dynamic_update_index_in_dim(rows, new, slot, 0)

        S, Y = jax.tree.map(store, (self.S, self.Y), (s, y))
        # Dropping the oldest pair zeroes its row and column; the new pair adds a column.
        here = jnp.arange(memory) == slot
        kept = jnp.where(here[:, None] | here[None, :] | pair.forget, 0, self.R_inverse)
        column = jnp.where(here, 1, -precision.times(kept, _project(S, y)))
        return self.replace(
            diagonal=learn_diagonal(self.diagonal, pair),
            S=S,
            Y=Y,
            R_inverse=jnp.where(here[None, :] & pair.usable, column[:, None], kept),
            last=(s, y),
            newest=slot,
        )

    def _conjugate(self, pair: Secant) -> Secant:
        """Where f looks quadratic, make the pair conjugate to the one before it.

        That is the pair that an exact line search would have given, so on a quadratic even one
        pair of memory gives conjugate gradients.
        """
        last_s, last_y = self.last
        a, b = vectors.sums(lambda s, y, ls, ly: (s * ly, y * ls), pair.s, pair.y, last_s, last_y)
        left = 1 - a * b  # ⟨s, y⟩ after the correction
        symmetric = ((a - b) ** 2 < 0.01 * left) & (a * b > 0) & (left > 1e-4)
        a, b, left = (jnp.where(symmetric, v, off) for v, off in ((a, 0), (b, 0), (left, 1)))
        return pair._replace(
            s=vectors.scale(lax.rsqrt(left), vectors.add_scaled(pair.s, -a, last_s)),
            y=vectors.scale(lax.rsqrt(left), vectors.add_scaled(pair.y, -b, last_y)),
        )

    def reset(self, diagonal: Vector) -> Self:
        return self.replace(diagonal=diagonal, R_inverse=jnp.zeros_like(self.R_inverse))

    def revise(self, estimate: Vector) -> Self:
        """Take in an independent estimate of the diagonal."""
        return self.replace(diagonal=revise_diagonal(self.diagonal, estimate))

    def apply(self, v: Vector) -> Vector:
        p = precision.times(self.R_inverse, _project(self.S, v))
        w = self.apply_initial(vectors.sub(v, _combine(p, self.Y)))
        q = precision.times(self.R_inverse.T, p - _project(self.Y, w))
        return vectors.add_scaled(w, 1.0, _combine(q, self.S))

    def apply_initial(self, v: Vector) -> Vector:
        return vectors.mul(self.diagonal, v)

    def descend_within(self, slope: Vector, lower: Vector, upper: Vector) -> Vector:
        """A quasi-Newton move of the free variables and a diagonal move of those at a limit.

        The caller clips the move to [lower, upper].
        """
        plain = jax.tree.map(lambda d, r: -d * r, self.diagonal, slope)
        free = jax.tree.map(lambda d, low, high: (low < d) & (d < high), plain, lower, upper)
        full = self.apply(jax.tree.map(lambda free, r: jnp.where(free, -r, 0), free, slope))
        return jax.tree.map(jnp.where, free, full, plain)


class Factored(LimitedMemory, saved=False):
    """Once a Hessian has been factorised, its inverse stands for D. A run saves only the rest."""

    factor: Array  # Cholesky's, as Lᵀ: LAPACK reads by columns, and would otherwise copy it
    is_formed: Array

    @classmethod
    def around(cls, metric: LimitedMemory) -> Self:
        size, dtype = vectors.size(metric.diagonal), metric.R_inverse.dtype
        return cls(**vars(metric), factor=jnp.zeros((size, size), dtype), is_formed=jnp.bool(False))

    def without_factor(self) -> LimitedMemory:
        return LimitedMemory(**{f.name: getattr(self, f.name) for f in fields(LimitedMemory)})

    def apply_initial(self, v: Vector) -> Vector:
        def solve(v: Vector) -> Vector:
            flat, unravel = ravel_pytree(v)
            return unravel(cho_solve((self.factor.T, True), flat))

        return lax.cond(self.is_formed, solve, super().apply_initial, v)


def _project(rows: Vector, v: Vector) -> Array:
    """The inner product of each row with v."""
    if _memory(rows) <= _UNROLLED:
        return jnp.stack(
            vectors.sums(lambda v, *rows: tuple(row * v for row in rows), v, *_each(rows))
        )
    parts = jax.tree.map(lambda rows, v: precision.times(rows, v, v.ndim), rows, v)
    return jax.tree.reduce(jnp.add, parts)


def _combine(weights: Array, rows: Vector) -> Vector:
    if _memory(rows) <= _UNROLLED:
        return jax.tree.map(
            lambda *rows: sum(w * row for w, row in zip(weights, rows)), *_each(rows)
        )
    return jax.tree.map(lambda rows: precision.times(weights, rows), rows)


def _memory(rows: Vector) -> int:
    return len(jax.tree.leaves(rows)[0])


def _each(rows: Vector) -> list[Vector]:
    return [jax.tree.map(operator.itemgetter(i), rows) for i in range(_memory(rows))]
