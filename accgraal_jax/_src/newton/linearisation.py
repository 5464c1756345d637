"""Derivatives of the gradient and of the prox, as operators."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import partial_eval

from accgraal_jax._src import vectors
from accgraal_jax._src.vectors import Vector

Operator = Callable[[Vector], Vector]


def has_derivative(function: Operator, x: Vector) -> bool:
    """Whether JAX has a rule. A `custom_vjp` in the way fails only once it is batched or run."""
    try:
        columns = jax.vmap(lambda x, v: _derivative(function, x, v), (None, 0))
        jax.eval_shape(lambda x: columns(x, jax.tree.map(lambda x: x[None], x)), x)
    except TypeError, ValueError, NotImplementedError:
        return False
    return True


def is_affine(function: Operator, x: Vector) -> bool:
    """Whether its derivative, as JAX traces it, makes no use of x."""
    return _is_constant(lambda y: _derivative(function, y, x), x)


def is_piecewise_affine(function: Operator, x: Vector) -> bool:
    """Whether its second derivative, as JAX traces it, is zero."""
    return _is_constant(lambda v: _derivative(lambda y: _derivative(function, y, x), x, v), x)


def _derivative(function: Operator, x: Vector, v: Vector) -> Vector:
    return jax.jvp(function, (x,), (v,))[1]


def _is_constant(function: Operator, x: Vector) -> bool:
    try:
        traced = jax.make_jaxpr(function)(x)
    except TypeError, ValueError, NotImplementedError:  # it has no such derivative
        return False
    _, used = partial_eval.dce_jaxpr(traced, [True] * len(traced.out_avals))
    return not any(used)


def by_differences(function: Operator, x: Vector) -> Operator:
    def difference(v: Vector) -> Vector:
        # The step is relative to the entries that v moves.
        extent, size = vectors.sums(lambda x, v: (abs(x * v), v * v), x, v)
        floor = 1e-3 * vectors.ratio(vectors.largest(x), vectors.largest(v), 0.0)
        span = jnp.maximum(vectors.ratio(extent, size, 0.0), floor)
        h = jnp.finfo(size.dtype).eps ** (1 / 3) * jnp.where(span > 0, span, 1)
        ahead, behind = (function(vectors.add_scaled(x, t, v)) for t in (h, -h))
        return vectors.scale(0.5 / h, vectors.sub(ahead, behind))

    return difference


def is_right(prox: Operator, v: Vector, landing: Vector) -> Array:
    """Whether JAX's derivative of a user's prox is right near v. Through a bisection it is not.

    The trial leans the way that the prox moved v, where a constraint that JAX overlooks shows most.
    It starts a little way along, since faint pulls crowd v with kinks, and either side may agree.
    """
    signs = vectors.random_signs(v, jnp.int32(0))
    trial = jax.tree.map(
        lambda r, v, p: jnp.where(v == p, r, abs(r) * jnp.sign(v - p)), signs, v, landing
    )
    size = vectors.largest(v)
    way = jnp.finfo(size.dtype).eps ** (1 / 3) * jnp.where(size > 0, size, 1)
    v = vectors.add_scaled(v, way, trial)
    landing, expected = jax.jvp(prox, (v,), (trial,))

    def mismatch(h: Array) -> Array:
        change = vectors.sub(prox(vectors.add_scaled(v, h, trial)), landing)
        return vectors.largest(vectors.add_scaled(expected, -1 / h, change))

    return jnp.min(lax.map(mismatch, way / jnp.array([8, -8, 128, -128], way.dtype))) <= 0.03


def of_custom_prox(prox: Operator, v: Vector) -> tuple[Vector, Operator]:
    """prox(v) and its derivative there: JAX's if that is right, or else by differences."""
    differences = by_differences(prox, v)
    if not has_derivative(prox, v):
        return prox(v), differences
    landing, P = jax.linearize(prox, v)
    right = is_right(prox, v, landing)
    return landing, lambda z: lax.cond(right, P, differences, z)
