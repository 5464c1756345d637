"""A positive definite inverse of a Hessian that may be singular to rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.solver.problem import follow


class Inverse(NamedTuple):
    matrix: Array
    condition: Array  # roughly, on a unit diagonal
    flat: Array  # whether some direction has no curvature, to rounding
    resolved: Array  # whether such directions stand clearly apart from the others
    flat_direction: Array  # one of them
    least_curvature: Array  # what that direction could show from its own inaccuracy


def invert(hessian: Array, unit: Array, flat_pivot: Array, ignored: Array | bool) -> Inverse:
    """`unit` scales the Hessian to a unit diagonal.

    Pivots that are lost in rounding become `flat_pivot`. Rows that are `ignored` are zero, and do
    not count as flat.
    """
    size = len(unit)
    noise = 4 * size**0.5 * jnp.finfo(unit.dtype).eps
    A = unit[:, None] * (hessian + hessian.T) / 2 * unit[None, :]
    A = jnp.where(jnp.logical_and(ignored, jnp.eye(size, dtype=bool)), 1, A)

    B, pivots = _by_cholesky(A, noise, flat_pivot)
    flat = pivots <= noise
    weakest = jnp.min(jnp.where(flat, 1, pivots))
    mixture = jnp.where(flat, 2 + jnp.sin(jnp.arange(size, dtype=unit.dtype)), 0)
    direction = flat_pivot * jnp.sum(B * mixture[None, :], axis=1)
    return Inverse(
        matrix=unit[:, None] * B * unit[None, :],
        condition=vectors.largest(B),
        flat=jnp.any(flat),
        resolved=~jnp.any(flat) | (weakest > 100 * noise),
        flat_direction=unit * direction,
        least_curvature=(noise**2 / weakest) * jnp.sum(direction**2),
    )


def _by_cholesky(A: Array, noise: float, flat_pivot: Array) -> tuple[Array, Array]:
    """The inverse and the pivots, largest first. Row by row, this builds [Lᵀ | L⁻¹].

    LAPACK has no such pivoting in JAX, and its batched calls can deadlock XLA's thread pool.
    """
    size = len(A)
    index = jnp.arange(size)

    def eliminate(count: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, remaining, pivots = carry  # `remaining` is the diagonal of the Schur complement
        k = jnp.argmax(jnp.where(pivots < 0, abs(remaining), -1))
        found, here = abs(remaining[k]), index == k
        row = jnp.concatenate([A[k], here.astype(A.dtype)]) - vectors.times(rows[:, k], rows)
        row *= lax.rsqrt(jnp.where(found > noise, found, flat_pivot))
        rows = lax.dynamic_update_index_in_dim(rows, row, count, 0)
        return rows, remaining - row[:size] ** 2, jnp.where(here, found, pivots)

    diagonal = jnp.sum(jnp.where(index[:, None] == index[None, :], A, 0), axis=0)
    start = jnp.tile(jnp.zeros_like(A), 2), diagonal, jnp.full_like(diagonal, -1)
    rows, _, pivots = lax.fori_loop(0, size, eliminate, follow(start, A))
    return vectors.times(rows[:, size:].T, rows[:, size:]), pivots
