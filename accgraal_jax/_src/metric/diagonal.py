"""A diagonal metric, which undoes differences of unit between the unknowns."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Vector

# A rough diagonal harms where scales are even, so it overrules only on strong evidence:
_FAR = 100  # times off, for one entry
_MIXED = 20  # times off, typically, and then it stands for every entry


class Secant(NamedTuple):
    """A move s and its change of gradient y, scaled to ⟨s, y⟩ = 1, or both zero if unusable."""

    s: Vector
    y: Vector
    usable: Array
    stiffness: Array  # ⟨s, M⁻¹s⟩, which is above 1 when M made the move too short
    unscaled: Array  # M's overall size is not known yet
    forget: Array  # rounding has spoiled the full matrix


class Diagonal(Saved):
    """M = diag(diagonal)."""

    diagonal: Vector

    @classmethod
    def empty(cls, x: Vector) -> Self:
        return cls(diagonal=jax.tree.map(jnp.ones_like, x))

    def learn(self, pair: Secant) -> Self:
        return self.replace(diagonal=learn_diagonal(self.diagonal, pair))

    def reset(self, diagonal: Vector) -> Self:
        return self.replace(diagonal=diagonal)

    def revise(self, estimate: Vector) -> Self:
        """Take in an independent estimate of the diagonal."""
        return self.replace(diagonal=revise_diagonal(self.diagonal, estimate))

    def apply(self, v: Vector) -> Vector:
        return vectors.mul(self.diagonal, v)

    def descend_within(self, slope: Vector, lower: Vector, upper: Vector) -> Vector:
        """The caller clips the move to [lower, upper]."""
        return vectors.scale(-1.0, self.apply(slope))


def revise_diagonal(diagonal: Vector, estimate: Vector) -> Vector:
    """Overrule the entries that are far from a rough estimate, keeping the size of the rest."""
    logs = jax.tree.map(lambda d, e: jnp.log(d) - jnp.log(e), diagonal, estimate)
    totals = vectors.sums(lambda log: (log, log * log), logs)
    mean, square = (total / vectors.size(diagonal) for total in totals)
    mixed = square - mean**2 > math.log(_MIXED) ** 2

    def revise(d: Array, e: Array, log: Array) -> Array:
        kept = jnp.where(abs(log - mean) > math.log(_FAR), jnp.exp(mean) * e, d)
        return jnp.where(mixed, e, kept)

    return jax.tree.map(revise, diagonal, estimate, logs)


def learn_diagonal(diagonal: Vector, pair: Secant) -> Vector:
    """Gilbert and Lemaréchal's update: rescale, then keep the diagonal of the BFGS update."""
    y_size, s_size = vectors.sums(lambda d, s, y: (d * y * y, s / d * s), diagonal, pair.s, pair.y)

    def update(d: Array, s: Array, y: Array) -> Array:
        kept = jnp.maximum(1 - s / d * s / s_size, jnp.finfo(d.dtype).eps)
        new = d / (y_size * kept + d * y * y)
        return jnp.where(pair.usable & (new > 0) & (new < jnp.inf), new, d)

    return jax.tree.map(update, diagonal, pair.s, pair.y)
