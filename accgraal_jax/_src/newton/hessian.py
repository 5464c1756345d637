"""The Hessian as a matrix or a diagonal, from products with it."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.newton.inversion import flat_pivot
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.work import Work
from accgraal_jax._src.vectors import Vector

PROBES = 8
_MOST_ENTRIES = 2**23  # of the objective's intermediate values, over the columns formed together


def matrix(H: Operator, x: Vector, work: Work) -> Array:
    flat, unravel = ravel_pytree(x)
    size = flat.size
    # XLA would lift products with a constant out of the loop, whether or not they are needed.
    identity = follow(jnp.eye(size, dtype=flat.dtype), flat) + 0 * flat[None, :]
    columns = jax.vmap(lambda v: vectors.ravel(H(unravel(v))), 1, 1)
    batches = min(size, math.ceil(size * work.entrywise / _MOST_ENTRIES))
    if batches <= 1:
        return columns(identity)
    padded = jnp.pad(identity, ((0, -size % batches), (0, 0))).reshape(batches, -1, size)
    return lax.map(lambda rows: columns(rows.T).T, padded).reshape(-1, size)[:size]


def diagonal_of(hessian: Array, like: Vector) -> Vector:
    on_diagonal = jnp.where(jnp.eye(len(hessian), dtype=bool), abs(hessian), 0)
    return ravel_pytree(like)[1](jnp.sum(on_diagonal, axis=0))


def estimate_diagonal(H: Operator, scaling: Vector, seed: Array) -> Vector:
    """The D for which the rows of H/√(DᵢDⱼ) have norms near 1, by random probes from a guess.

    Each probe halves the guess's error in the logarithm. One can be small by chance, so an
    entry keeps the largest of a group: two pairs, then the rest.
    """

    def probe(count: Array, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        u, D = carry
        response = H(vectors.mul(u, vectors.random_signs(u, seed + count)))
        opens_group = (count <= 4) & (count % 2 == 0)
        D = jax.tree.map(
            lambda D, r, u: jnp.maximum(jnp.where(opens_group, 0, D), abs(r) / u), D, response, u
        )
        return jax.tree.map(_inverse_root, D, u), D

    start = scaling, vectors.scale(0.0, scaling)
    return lax.fori_loop(jnp.int32(0), jnp.int32(PROBES), probe, start)[1]


def jacobi_scaling(D: Vector, x: Vector, slope: Vector, last: Vector) -> Vector:
    """1/√Dᵢ. Where f is linear, what makes the step as long as x; where it is level, the last."""
    span = vectors.largest(x)
    span = jnp.where(span > 0, span, 1)

    def one(D: Array, slope: Array, last: Array) -> Array:
        linear = abs(slope) / span
        curved = jnp.finfo(D.dtype).eps * linear < D
        return _inverse_root(jnp.where(curved, D, linear / flat_pivot(D.dtype)), last)

    return jax.tree.map(one, D, slope, last)


def _inverse_root(D: Array, otherwise: Array) -> Array:
    limits = jnp.finfo(D.dtype)
    return jnp.where((limits.tiny / limits.eps**0.5 < D) & (jnp.inf > D), lax.rsqrt(D), otherwise)
