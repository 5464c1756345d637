"""The group lasso."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import prox as specs
from accgraal_jax._src import vectors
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
        return vectors.sums(
            lambda w, x, norm: (w * x * vectors.ratio(x, norm, 0.0),), strength, x, norms(x)
        )[0]

    def prox(v: Vector, steps: Vector) -> Vector:
        def shrink(v: Array, norm: Array, step: Array, w: Array) -> Array:
            kept = (norm > step * w) | (w == 0)
            return jnp.where(kept, v * (1 - vectors.ratio(step * w, norm, 0.0)), 0)

        return jax.tree.map(shrink, v, norms(v), steps, strength)

    def admit(diagonal: Vector) -> Vector:
        tied = over_groups(jax.ops.segment_min, diagonal)
        return jax.tree.map(lambda w, d, tied: jnp.where(w == 0, d, tied), strength, diagonal, tied)

    valid = vectors.sums(lambda w: (~(w >= 0),), strength)[0] == 0
    return Coupled(value, prox, admit, project=lambda x: x, is_valid=valid)
