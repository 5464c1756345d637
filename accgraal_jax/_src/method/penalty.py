"""The nonsmooth term h of f + h, as the method sees it. `accgraal_jax.prox` builds these."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.vectors import Scalar, Vector


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Separable:
    """h = Σ l1·|x| within [lower, upper]. The drivers add the smooth ½Σ l2·x² to f."""

    l1: Vector
    l2: Vector | None
    lower: Vector
    upper: Vector

    @property
    def is_valid(self) -> Array:
        """Traced bounds and strengths cannot be refused when they are given."""

        def faults(l1: Array, lower: Array, upper: Array) -> tuple[Array]:
            return (~((lower <= upper) & (l1 >= 0)),)

        return vectors.sums(faults, self.l1, self.lower, self.upper)[0] == 0

    def value(self, x: Vector) -> Array:
        return vectors.dot(self.l1, jax.tree.map(abs, x))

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

    def multipliers(self, x: Vector, grad: Vector) -> Vector:
        """The least slope of f + h as each entry moves either way. Below zero, it wants to."""

        def one(x: Array, g: Array, l1: Array, lower: Array, upper: Array) -> Array:
            up = jnp.where(x < upper, g + jnp.where(x >= 0, l1, -l1), jnp.inf)
            return jnp.minimum(up, jnp.where(x > lower, jnp.where(x > 0, -l1, l1) - g, jnp.inf))

        return jax.tree.map(one, x, grad, self.l1, self.lower, self.upper)

    def residual(self, x: Vector, grad: Vector) -> Vector:
        """The shortest subgradient of f + h."""

        def one(x: Array, slope: Array, lower: Array, upper: Array) -> Array:
            return jnp.where(is_held(x, slope, lower, upper), 0, slope)

        return jax.tree.map(one, x, *self.face(x, grad))


def is_held(x: Array, slope: Array, lower: Array, upper: Array, margin: Scalar = 0.0) -> Array:
    """Whether x is at a limit, and the slope pulls it inwards by no more than `margin`."""
    return ((x <= lower) & (slope >= -margin)) | ((x >= upper) & (slope <= margin))


@dataclass(frozen=True)
class Coupled:
    """Any other h, given by its parts."""

    value: Callable[[Vector], Array]
    prox: Callable[[Vector, Vector], Vector]
    admit: Callable[[Vector], Vector]  # the nearest diagonal metric in which `prox` is exact
    project: Callable[[Vector], Vector]  # onto the domain of h
    is_custom: bool = False  # a user's own: it admits no metric, and its Jacobian may be wrong
    l2: Vector | None = None
    is_valid: Array | bool = True
    is_feasible: Callable[[Vector], Array | bool] = lambda _: True  # whether x meets its equalities

    def confine(self, x: Vector) -> Vector:
        return x


Penalty = Separable | Coupled


def ridge(penalty: Penalty | None, x: Vector) -> Array | float:
    """The smooth part of an elastic net."""
    if penalty is None or penalty.l2 is None:
        return 0.0
    return sum(jax.tree.leaves(jax.tree.map(lambda w, x: jnp.sum(w * x * x), penalty.l2, x))) / 2
