"""The group lasso."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import prox as specs
from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.vectors import Vector


def group_lasso(spec: specs.GroupLasso, layout: Layout) -> Coupled:
    def number(labels: Any, shape: tuple[int, ...]) -> Array:
        """Renumber one leaf's labels from zero."""
        labels = jnp.broadcast_to(labels, shape).ravel()
        return jnp.searchsorted(jnp.sort(labels), labels).reshape(shape)

    labels = layout.spread(spec.groups, 0, "groups")
    ids = [number(leaf, shape) for leaf, shape in zip(labels, layout.shapes)]

    def over_groups(reduce: Callable[..., Array], v: Vector) -> Vector:
        """Give each entry the reduction of v over its group."""
        leaves = zip(layout.split(v), ids)
        return layout.join([reduce(v.ravel(), i.ravel(), i.size)[i] for v, i in leaves])

    def norms(x: Vector) -> Vector:
        squares = over_groups(jax.ops.segment_sum, vectors.mul(x, x))
        return jax.tree.map(
            lambda s: jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0), squares
        )

    strength = over_groups(jax.ops.segment_max, layout.pack_prefix(spec.strength, 0.0, "prox"))

    def value(x: Vector) -> Array:
        size = lax.stop_gradient(vectors.largest(x))
        y = jax.tree.map(lambda x: vectors.ratio(x, size, 0.0), x)  # x's squares may overflow
        return vectors.sums(
            lambda w, x, y, norm: (w * x * vectors.ratio(y, norm, 0.0),), strength, x, y, norms(y)
        )[0]

    def prox(v: Vector, steps: Vector) -> Vector:
        thresholds = vectors.mul(steps, strength)
        leaves = zip(layout.split(v), layout.split(thresholds), ids)
        return layout.join(
            [_shrink(v.ravel(), c.ravel(), i.ravel()).reshape(v.shape) for v, c, i in leaves]
        )

    valid = vectors.sums(lambda w: (~(w >= 0),), strength)[0] == 0
    return Coupled(value, prox, admit=lambda d: d, project=lambda x: x, is_valid=valid)


def _shrink(v: Array, thresholds: Array, ids: Array) -> Array:
    """The prox in a diagonal metric: xᵢ = vᵢ·r/(r + thresholdᵢ), where r is its group's norm.

    That makes r the root of a trust region's secular equation, ‖v/(r + thresholds)‖ = 1, or zero.
    """

    def sums(r: Array) -> tuple[Array, Array]:
        """That norm squared, and half the rate at which it falls."""
        inverse = vectors.ratio(1.0, r[ids] + thresholds, 0.0)
        squares = (v * inverse) ** 2
        totals = jax.ops.segment_sum(jnp.stack([squares, squares * inverse], 1), ids, v.size)
        return totals[:, 0], totals[:, 1]

    def newton(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """On the norm's reciprocal, which is concave. Equal thresholds take one step."""
        r, (squared, rate) = carry[0], sums(carry[0])
        excess = jnp.maximum(jnp.sqrt(squared) - 1, 0)
        risen = r + excess * vectors.ratio(squared, rate, 0.0)
        return risen, jnp.any((excess > jnp.finfo(v.dtype).eps ** 0.5) & (risen > r))

    def solve(_: Any, r: Array) -> Array:
        return lax.while_loop(lambda carry: carry[1], newton, follow((r, jnp.bool(True)), r))[0]

    least = jnp.maximum(jax.ops.segment_max(abs(v) - thresholds, ids, v.size), 0)
    r = lax.custom_root(
        lambda r: jnp.where(r > 0, sums(r)[0] - 1, r),
        lax.stop_gradient(least),
        solve,
        lambda slope, change: change / slope(jnp.ones_like(change)),
    )[ids]
    return v * vectors.ratio(r, r + thresholds, 1.0)
