"""A positive definite inverse of a Hessian that may be singular to rounding."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import precision


def flat_pivot(dtype: Any) -> float:
    """The curvature, on a unit diagonal, to assume where there is none.

    It is midway in the logarithm between 1 and rounding: a real slope is followed far, and
    a slope that is noise does not make x drift.
    """
    return 4 * float(jnp.finfo(dtype).eps) ** 0.5


def invert(hessian: Array, scaling: Array) -> Array:
    """By Cholesky's method with pivoting, which builds [Lᵀ | L⁻¹] row by row.

    `scaling` gives the Hessian a unit diagonal. JAX's LAPACK has no such pivoting, and its
    batched calls can deadlock XLA's thread pool.
    """
    size, index = len(hessian), jnp.arange(len(hessian))
    # A sum over many rows of data carries many roundings.
    noise = 300 * size**0.5 * float(jnp.finfo(hessian.dtype).eps)
    A = scaling[:, None] * (hessian + hessian.T) / 2 * scaling[None, :]

    def eliminate(count: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, remaining = carry  # the Schur complement's diagonal, or -∞ where it is done
        k = jnp.argmax(remaining)
        pivot, here = abs(remaining[k]), index == k
        row = jnp.concatenate([A[k], here.astype(A.dtype)]) - precision.times(rows[:, k], rows)
        # Once the Schur complement is noise, only its diagonal is kept, so that nothing grows.
        row = jnp.where((remaining[k] > noise) | (jnp.arange(2 * size) >= size), row, 0)
        row *= lax.rsqrt(jnp.where(pivot > noise, pivot, flat_pivot(A.dtype)))
        rows = lax.dynamic_update_index_in_dim(rows, row, count, 0)
        return rows, jnp.where(here, -jnp.inf, remaining - row[:size] ** 2)

    diagonal = jnp.sum(jnp.where(index[:, None] == index[None, :], A, 0), axis=0)
    start = jnp.tile(0 * A, 2), diagonal
    root = lax.fori_loop(0, size, eliminate, start)[0][:, size:] * scaling[None, :]
    return precision.times(root.T, root)


def factorise(hessian: Array, scaling: Array, held: Array) -> Array:
    """Cholesky's Lᵀ by LAPACK, for many unknowns. `held` entries keep only their diagonal."""
    kept, index = jnp.where(held, 0, scaling), jnp.arange(len(held))
    A = kept[:, None] * hessian * kept[None, :]
    A = A.at[index, index].add(held.astype(A.dtype) + flat_pivot(A.dtype), unique_indices=True)
    return lax.linalg.cholesky(A.T, symmetrize_input=False).T / scaling[None, :]
