"""What `tol` is relative to."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.vectors import Vector


@dataclass(frozen=True)
class Gauge:
    """Each entry is judged against its own size, plus a scale that it borrows from the others."""

    size: Vector
    x0: Vector

    @classmethod
    def at(cls, x: Vector, x0: Vector, tol: Array) -> "Gauge":
        """The size has a floor from the start, so that a minimiser at zero can be reached."""
        return cls(jax.tree.map(lambda x, x0: abs(x) + tol**2 * abs(x0), x, x0), x0)

    def borrowed(self, unit: Vector) -> Vector:
        """The size of x in each entry's unit, but no more than ‖x‖∞."""
        span = vectors.largest(self.size)
        scaled_span = vectors.largest(vectors.divide(self.size, unit))
        return jax.tree.map(lambda unit: jnp.minimum(span, unit * scaled_span), unit)

    def limited(self, borrowed: Vector, exacting: Array) -> Vector:
        """When `exacting`, an entry borrows little beyond its own size."""

        def limit(borrowed: Array, size: Array, x0: Array) -> Array:
            return jnp.where(exacting, jnp.minimum(borrowed, 3 * size + abs(x0) / 10), borrowed)

        return jax.tree.map(limit, borrowed, self.size, self.x0)

    def error(self, step: Vector, borrowed: Vector) -> Array:
        def relative(step: Array, size: Array, borrowed: Array) -> Array:
            return jnp.where(step == 0, 0, step / (size + borrowed))

        return vectors.largest(jax.tree.map(relative, step, self.size, borrowed))
