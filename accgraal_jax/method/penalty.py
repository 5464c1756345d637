"""The nonsmooth term h of f + h, as the method sees it. `accgraal_jax.prox` builds these."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method.segment import Point
from accgraal_jax.vectors import Vector


@dataclass(frozen=True)
class Separable:
    """h = Σ l1·|x| within [lower, upper]. The drivers add the smooth ½Σ l2·x² to f."""

    l1: Vector
    l2: Vector | None
    lower: Vector
    upper: Vector

    def value(self, x: Vector) -> Array:
        return vectors.dot(self.l1, jax.tree.map(abs, x))

    def rise(self, start: Point, end: Point) -> Array:
        def term(l1: Array, x0: Array, x1: Array) -> tuple[Array]:
            return (l1 * (abs(x1) - abs(x0)).astype(l1.dtype),)

        return vectors.sums(term, self.l1, start.x, end.x)[0]

    def prox(self, v: Vector, steps: Vector) -> Vector:
        def shrink(v: Array, step: Array, l1: Array) -> Array:
            threshold = jnp.where(l1 == 0, 0, step) * l1
            return jnp.where((abs(v) > threshold) | (l1 == 0), v - jnp.sign(v) * threshold, 0)

        return self.confine(jax.tree.map(shrink, v, steps, self.l1))

    def confine(self, x: Vector) -> Vector:
        def clip(x: Array, lower: Array, upper: Array) -> Array:
            # Unlike jnp.clip, this has derivative 0, not ½, on a bound.
            return jnp.where(x <= lower, lower, jnp.where(x >= upper, upper, x))

        return jax.tree.map(clip, x, self.lower, self.upper)

    project = confine

    def admit(self, diagonal: Vector) -> Vector:
        return diagonal

    def face(self, x: Vector, grad: Vector) -> tuple[Vector, Vector, Vector]:
        """The box that x descends into, on which h is linear: the slope of f + h, its corners."""

        def one(x: Array, g: Array, l1: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
            side = jnp.where(x == 0, jnp.where(abs(g) > l1, -jnp.sign(g), 0), jnp.sign(x))
            return (
                g + l1 * side,
                jnp.where((l1 > 0) & (side >= 0), jnp.maximum(lower, 0), lower),
                jnp.where((l1 > 0) & (side <= 0), jnp.minimum(upper, 0), upper),
            )

        faces = jax.tree.map(one, x, grad, self.l1, self.lower, self.upper)
        return jax.tree.transpose(jax.tree.structure(x), None, faces)


@dataclass(frozen=True)
class Coupled:
    """Any other h, given by its parts."""

    value: Callable[[Vector], Array]
    rise: Callable[[Point, Point], Array]
    prox: Callable[[Vector, Vector], Vector]
    admit: Callable[[Vector], Vector]  # the nearest diagonal metric in which `prox` is exact
    project: Callable[[Vector], Vector]  # onto the domain of h
    l2: None = None

    def confine(self, x: Vector) -> Vector:
        return x


Penalty = Separable | Coupled


def residual(penalty: Penalty, x: Vector, grad: Vector, steps: Vector) -> Vector:
    """(x - prox(x - steps·grad)) / steps, which plays the part of the gradient."""
    landing = penalty.prox(vectors.sub(x, vectors.mul(steps, grad)), steps)
    return jax.tree.map(lambda x, p, step: (x - p) / step, x, landing, steps)


def ridge(penalty: Penalty | None, x: Vector) -> Array | float:
    """The smooth part of an elastic net."""
    if penalty is None or penalty.l2 is None:
        return 0.0
    return sum(jax.tree.leaves(jax.tree.map(lambda w, x: jnp.sum(w * x * x), penalty.l2, x))) / 2
