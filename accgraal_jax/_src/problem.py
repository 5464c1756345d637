"""The problem as the solver sees it: functions of the working vector."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src.method.penalty import Penalty
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton import linearisation
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.work import Work
from accgraal_jax._src.vectors import Vector


@dataclass(frozen=True)
class Problem:
    """Minimise `smooth` + `penalty` from x0."""

    smooth: Callable[[Vector], Array]
    penalty: Penalty | None
    x0: Vector
    value_eps: float  # the precision in which the objective computes its value
    work: Work
    has_hessian: bool  # whether JAX can differentiate the gradient
    lanes: int = 1  # the problems that are solved in step with this one, itself included
    on_a_path: bool = False  # whether a like problem comes before it, as a rule

    @functools.cached_property
    def is_quadratic(self) -> bool:
        return self.has_hessian and linearisation.is_affine(jax.grad(self.smooth), self.x0)

    @functools.cached_property
    def is_piecewise_quadratic(self) -> bool:
        gradient = jax.grad(self.smooth)
        return self.has_hessian and linearisation.is_piecewise_affine(gradient, self.x0)

    def evaluate(self, x: Vector) -> Point:
        value, grad = jax.value_and_grad(self.smooth)(x)
        return Point(x=x, value=value, grad=grad)

    def project(self, x: Vector) -> Vector:
        """Onto the penalty's domain, outside which f is never evaluated."""
        return x if self.penalty is None else self.penalty.project(x)

    def expand(self, x: Vector) -> tuple[Point, Operator]:
        """The evaluation at x, and the product with the Hessian there.

        Second derivatives that are not finite, as for |z|² or |x|^1.5 at zero, count as zero.
        """
        if self.has_hessian:
            _, H, point = jax.linearize(
                lambda x: ((p := self.evaluate(x)).grad, p), x, has_aux=True
            )
        else:
            point = self.evaluate(x)
            H = linearisation.by_differences(lambda x: self.evaluate(self.project(x)).grad, x)
        return point, lambda v: jax.tree.map(lambda h: jnp.where(jnp.isfinite(h), h, 0), H(v))
