"""A user's own prox or projection."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import prox as specs
from accgraal_jax._src import vectors
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.vectors import Vector


def custom(spec: specs.Custom, layout: Layout) -> Coupled:
    def smallest(steps: Vector) -> Array:
        return functools.reduce(
            jnp.minimum, [jnp.min(s, initial=jnp.inf) for s in jax.tree.leaves(steps)]
        )

    def prox(v: Vector, steps: Vector) -> Vector:
        step = () if spec.penalty is None else (smallest(steps),)
        return layout.pack(spec.prox(layout.unpack(v), *step, *spec.args, **spec.kwargs))

    def value(x: Vector) -> Array:
        h = 0.0 if spec.penalty is None else spec.penalty(layout.unpack(x), *spec.args)
        return jnp.asarray(h, layout.dtype)

    def project(x: Vector) -> Vector:
        nearby = prox(x, jax.tree.map(jnp.ones_like, x))
        return nearby if spec.penalty is None else vectors.where(jnp.isfinite(value(x)), x, nearby)

    def admit(diagonal: Vector) -> Vector:
        return jax.tree.map(lambda d: jnp.full_like(d, smallest(diagonal)), diagonal)

    return Coupled(value, prox, admit, project, is_custom=True)
