"""Inverses of a Hessian that may be singular to rounding."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import precision

_FLAT = 4  # roundings of curvature, on a unit diagonal, that identify nothing


def flat_pivot(dtype: Any) -> float:
    """The curvature, on a unit diagonal, to assume where there is none.

    It is midway in the logarithm between 1 and rounding: a real slope is followed far, and
    a slope that is noise does not make x drift.
    """
    return 4 * float(jnp.finfo(dtype).eps) ** 0.5


def invert(hessian: Array, scaling: Array) -> Array:
    """Positive definite, whatever the Hessian. `scaling` gives that a unit diagonal."""
    rows = _eliminate(hessian, scaling, float(jnp.finfo(hessian.dtype).eps))
    root = rows[:, len(hessian) :] * scaling[None, :]
    return precision.times(root.T, root)


def invert_where_identified(
    in_basis: Callable[[Array], Array],
    flatten: Callable[[Array, Array], Array],
    like: Array,
    eps: float,
) -> Array:
    """NaN in the rows and columns that a flat direction touches.

    Every generalised inverse agrees on the rest. `in_basis(T)` is THTᵀ, from products with the
    rows of T, whose precision is `eps`. The Hessian's own entries drown a weak direction, such as
    a raw year's, so it is formed again in a basis that makes it nearly the identity.
    `flatten` mends the Jacobi scaling where the diagonal is only rounding.
    """
    size = len(like)
    hessian = in_basis(jnp.eye(size, dtype=like.dtype))
    diagonal = jnp.diagonal(hessian)
    scaling = jnp.where(diagonal > 0, lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 1)
    scaling = flatten(scaling, abs(diagonal))
    basis = _eliminate(hessian, scaling, eps)[:, size:]
    again = _eliminate(in_basis(basis * scaling[None, :]), jnp.ones_like(like), eps)
    factor, root = again[:, :size], precision.times(again[:, size:], basis)
    is_flat = jnp.all(factor == 0, axis=1) | (_FLAT * eps * jnp.sum(root**2, axis=1) > 1)
    curved = jnp.where(is_flat[:, None], 0, root)
    inverse = precision.times(curved.T, curved)
    flat = jnp.where(is_flat[:, None], abs(root) / jnp.max(abs(root), axis=1, keepdims=True), 0)
    # Rounding reaches the flat directions in proportion to an entry's standard error.
    touched = jnp.max(flat, axis=0) > eps ** (2 / 3) * jnp.sqrt(jnp.diagonal(inverse))
    inverse *= scaling[:, None] * scaling[None, :]
    return jnp.where(touched[:, None] | touched[None, :], jnp.nan, inverse)


def _eliminate(hessian: Array, scaling: Array, eps: float) -> Array:
    """[Lᵀ | L⁻¹], row by row, by Cholesky's method with pivoting.

    JAX's LAPACK has no such pivoting, and its batched calls can deadlock XLA's thread pool.
    """
    size, index = len(hessian), jnp.arange(len(hessian))
    noise = 300 * size**0.5 * eps  # a sum over many rows of data carries many roundings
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
    return lax.fori_loop(0, size, eliminate, (jnp.tile(0 * A, 2), diagonal))[0]


def factorise(hessian: Array, scaling: Array, held: Array) -> Array:
    """Cholesky's Lᵀ by LAPACK, for many unknowns. `held` entries keep only their diagonal."""
    kept, index = jnp.where(held, 0, scaling), jnp.arange(len(held))
    A = kept[:, None] * hessian * kept[None, :]
    A = A.at[index, index].add(held.astype(A.dtype) + flat_pivot(A.dtype), unique_indices=True)
    return lax.linalg.cholesky(A.T, symmetrize_input=False).T / scaling[None, :]
