"""Arithmetic on pytrees seen as vectors, leaf by leaf, with no flattened copy."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

Vector = Any
Scalar = Array | float

_LONGEST_RUN = 1024  # entries added one after another; more would lose digits in float32


def add_scaled(x: Vector, factor: Scalar, direction: Vector) -> Vector:
    """x + factor * direction."""
    return jax.tree.map(lambda x, d: x + factor * d, x, direction)


def blend(weight: Scalar, x: Vector, z: Vector) -> Vector:
    """weight * x + (1 - weight) * z, exact where the two agree."""
    return jax.tree.map(lambda x, z: z + weight * (x - z), x, z)


def scale(factor: Scalar, x: Vector) -> Vector:
    return jax.tree.map(lambda x: factor * x, x)


def sub(x: Vector, z: Vector) -> Vector:
    return jax.tree.map(operator.sub, x, z)


def mul(x: Vector, z: Vector) -> Vector:
    return jax.tree.map(operator.mul, x, z)


def divide(x: Vector, z: Vector) -> Vector:
    return jax.tree.map(operator.truediv, x, z)


def ravel(x: Vector) -> Array:
    return ravel_pytree(x)[0]


def where[T](condition: Array | bool, if_true: T, if_false: T) -> T:
    """Select between two pytrees with one scalar condition."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def cast_like(x: Vector, model: Vector) -> Vector:
    return jax.tree.map(lambda x, model: x.astype(model.dtype), x, model)


def size(x: Vector) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(x))


def real_dtype(x: Vector) -> jnp.dtype:
    """The dtype of scalars that go with x: real, and at least float32."""
    dtypes = [jnp.finfo(leaf.dtype).dtype for leaf in jax.tree.leaves(x)]
    return max([jnp.dtype("float32"), *dtypes], key=lambda dtype: dtype.itemsize)


def product(a: Array, b: Array) -> Array:
    """One term of the real inner product."""
    return (a.conj() * b).real


def sums(terms: Callable[..., tuple[Array, ...]], *vectors: Vector) -> tuple[Array, ...]:
    """Total each of the entrywise `terms(*entries)`, in one pass over memory."""
    dtype = real_dtype(vectors[0])
    leaves = zip(*(jax.tree.leaves(vector) for vector in vectors))
    totals = [_totals([term.astype(dtype) for term in terms(*entries)]) for entries in leaves]
    return totals[0] if len(totals) == 1 else _totals([jnp.stack(parts) for parts in zip(*totals)])


@jax.custom_jvp
def _totals(terms: Sequence[Array]) -> tuple[Array, ...]:
    count = terms[0].size
    # Rows must not straddle devices, or a sharded leaf would be gathered.
    per_device = count // math.gcd(count, jax.device_count())
    run = max(d for d in range(1, _LONGEST_RUN + 1) if per_device % d == 0)
    short = count <= _LONGEST_RUN
    if not (short or run >= 8) or any(any(jax.typeof(t).sharding.spec) for t in terms):
        return tuple(jnp.sum(term) for term in terms)
    rows = lax.reduce(
        tuple(term if short else term.reshape(-1, run) for term in terms),
        (terms[0].dtype.type(0),) * len(terms),
        lambda left, right: tuple(map(lax.add, left, right)),
        range(terms[0].ndim) if short else (1,),
    )
    if short:
        return tuple(rows)
    return _totals(rows) if jax.device_count() == 1 else tuple(map(jnp.sum, rows))


@_totals.defjvp
def _totals_jvp(primals: Any, tangents: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """JAX cannot differentiate a reduction of several arrays if some of them are constant."""
    return _totals(*primals), tuple(map(jnp.sum, tangents[0]))


def dot(x: Vector, z: Vector) -> Array:
    return sums(lambda x, z: (product(x, z),), x, z)[0]


def norm1(x: Vector) -> Array:
    """The 1-norm, which unlike the 2-norm neither overflows nor underflows before x does."""
    return sums(lambda x: (abs(x),), x)[0]


def largest(x: Vector) -> Array:
    """The largest magnitude of an entry, with NaN counted as infinite."""
    sizes = [jnp.where(jnp.isnan(leaf), jnp.inf, abs(leaf)) for leaf in jax.tree.leaves(x)]
    return functools.reduce(jnp.maximum, [jnp.max(leaf, initial=0) for leaf in sizes])


def norm(x: Vector) -> Array:
    """The 2-norm, safe from overflow."""
    unit = norm1(x)
    scaled = scale(ratio(1.0, unit, 0.0), x)
    return unit * jnp.sqrt(dot(scaled, scaled))


def ratio(top: Scalar, bottom: Array, otherwise: Scalar = jnp.inf) -> Array:
    """top / bottom where bottom is positive."""
    positive = bottom > 0
    return jnp.where(positive, top / jnp.where(positive, bottom, 1), otherwise)


def random_signs(like: Vector, seed: Array) -> Vector:
    """Entries from ±[½, 1], by a hash of their position: cheaper to compile than `jax.random`."""

    def draw(number: int, leaf: Array) -> Array:
        bits = (seed + 1 + 977 * number).astype(jnp.uint32) + jnp.zeros_like(leaf, jnp.uint32)
        for axis, extent in enumerate(leaf.shape):
            position = lax.broadcasted_iota(jnp.uint32, leaf.shape, axis)
            bits = bits * jnp.uint32(2 * extent + 1) + position
        for multiplier in (0x7FEB352D, 0x846CA68B, 0x9E3779B1):
            bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
        uniform = (bits >> 8).astype(leaf.dtype) / 2**24
        return jnp.where(uniform < 0.5, uniform - 1, uniform)

    leaves, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [draw(*numbered) for numbered in enumerate(leaves)])
