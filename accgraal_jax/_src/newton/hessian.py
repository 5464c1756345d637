"""The Hessian as a matrix or a diagonal, from products with it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax._src import vectors
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton.cancellation import Cancelled
from accgraal_jax._src.newton.inversion import flat_pivot
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.vectors import Vector

PROBES = 8
_MOST_ENTRIES = 2**21  # of the objective's intermediate values, over the columns formed together
_MOST_ACCELERATOR_ENTRIES = 2**26


class Curvature(NamedTuple):
    """The Hessian at a point."""

    H: Operator
    diagonal: Vector
    scaling: Vector  # Jacobi's
    preconditioner: Metric
    cancelled: Cancelled  # at the start


def matrix(H: Operator, x: Vector, entries: float, is_optional: bool = False) -> Array:
    """One product makes about so many `entries` of intermediate values.

    XLA lifts out of a loop whatever x does not change, such as X @ I or a quadratic's whole
    Hessian, and lanes share it. That is a waste if the matrix `is_optional`.
    """
    flat, unravel = ravel_pytree(x)
    size = flat.size
    most = _MOST_ENTRIES if jax.default_backend() == "cpu" else _MOST_ACCELERATOR_ENTRIES
    batches = min(size, math.ceil(size * entries / most))
    index = jnp.arange(size) + (
        jnp.isnan(flat).astype(int) if is_optional else jnp.zeros_like(flat, int)
    )

    def rows(numbers: Array) -> Array:
        units = (index[:, None] == numbers[None, :]).astype(flat.dtype)
        return jax.vmap(lambda v: vectors.ravel(H(unravel(v))), 1, 0)(units)

    if batches <= 1:
        return rows(jnp.arange(size))
    numbers = jnp.arange(size + -size % batches).reshape(batches, -1)
    return lax.map(rows, numbers).reshape(-1, size)[:size]


def diagonal_of(hessian: Array, like: Vector) -> Vector:
    return ravel_pytree(like)[1](abs(jnp.diagonal(hessian)))


class Probed(NamedTuple):
    """An estimate of the diagonal, and a product with the same Hessian."""

    diagonal: Vector
    v: Vector
    Hv: Vector

    @classmethod
    def blank(cls, like: Vector) -> Probed:
        return cls(*[vectors.scale(0.0, like)] * 3)


def estimate_diagonal(H: Operator, scaling: Vector, seed: Array) -> Probed:
    """The D for which the rows of H/√(DᵢDⱼ) have norms near 1, by random probes from a guess.

    Each probe halves the guess's error in the logarithm. One can be small by chance, so an
    entry keeps the largest of a group: two pairs, then the rest.
    """

    def draw(count: Array, u: Vector) -> Vector:
        return jax.tree.map(jnp.copysign, u, vectors.random_signs(u, seed + count))

    # Each turn draws the next one's vector, or XLA would redraw an entry for each use of it.
    def probe(count: Array, carry: tuple[Vector, Probed]) -> tuple[Vector, Probed]:
        v, (D, _, _) = carry
        Hv, opens_group = H(v), (count <= 4) & (count % 2 == 0)
        D = jax.tree.map(
            lambda D, Hv, v: jnp.maximum(jnp.where(opens_group, 0, D), abs(Hv / v)), D, Hv, v
        )
        return draw(count + 1, jax.tree.map(inverse_root, D, v)), Probed(D, v, Hv)

    start = draw(jnp.int32(0), scaling), Probed.blank(scaling)
    return lax.fori_loop(jnp.int32(0), jnp.int32(PROBES), probe, start)[1]


def follow_diagonal(H: Operator, earlier: Probed) -> tuple[Vector, Array]:
    """From one product: an earlier estimate plus its change, and whether that change is small."""
    change = vectors.divide(vectors.sub(H(earlier.v), earlier.Hv), earlier.v)
    large = vectors.sums(lambda D, change: (~(abs(change) <= D / 2),), earlier.diagonal, change)[0]
    return vectors.add_scaled(earlier.diagonal, 1.0, change), large == 0


def jacobi_scaling(D: Vector, x: Vector, slope: Vector, last: Vector) -> Vector:
    """1/√Dᵢ. Where f is linear, what makes the step as long as x; where it is level, the last."""
    span = vectors.largest(x)
    span = jnp.where(span > 0, span, 1)

    def one(D: Array, slope: Array, last: Array) -> Array:
        linear = abs(slope) / span
        curved = jnp.finfo(D.dtype).eps * linear < D
        return inverse_root(jnp.where(curved, D, linear / flat_pivot(D.dtype)), last)

    return jax.tree.map(one, D, slope, last)


def inverse_root(D: Array, otherwise: Array) -> Array:
    limits = jnp.finfo(D.dtype)
    return jnp.where((limits.tiny / limits.eps**0.5 < D) & (jnp.inf > D), lax.rsqrt(D), otherwise)
