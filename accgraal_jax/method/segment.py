"""What two evaluations say about f between them, with guards against rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.records import Record
from accgraal_jax.vectors import Scalar, Vector, product


class Point(Record):
    """A point with its value, which is NaN when not supplied, and its gradient."""

    x: Vector
    value: Array
    grad: Vector

    @property
    def wide_x(self) -> Vector:
        """x in the gradient's precision, which is higher for 16-bit parameters."""
        return vectors.cast_like(self.x, self.grad)


class Segment(NamedTuple):
    """From `start` to `end`, with s the move and y the change of gradient."""

    slope: Array  # ⟨∇f(start), s⟩
    bend: Array  # ⟨s, y⟩
    rise: Array  # f(end) - f(start)
    curvature: Array  # Λ(start; end)
    length: Array  # ‖s‖₁
    change: Array  # ‖y‖₁
    grad_length: Array  # ‖∇f(end)‖₁
    x_length: Array  # ‖end‖₁

    @property
    def opening(self) -> Array:
        """A length for a first move from `end`: a fixed η₀ might not move it at all."""
        return 0.1 * jnp.maximum(1, self.x_length)


def measure(
    start: Point,
    end: Point,
    grad_length: Array,
    diagonal: Vector | None = None,
    value_eps: float = 0.0,
) -> Segment:
    """Measure the segment in one pass. `grad_length` is the size of ∇f(start)."""
    eps = max(value_eps, float(jnp.finfo(start.value.dtype).eps))
    unit = vectors.ratio(1.0, grad_length, 1.0)  # ‖y‖² can overflow long before y does

    def terms(x0: Array, g0: Array, x1: Array, g1: Array, d: Scalar = 1.0) -> tuple[Array, ...]:
        x0, x1 = x0.astype(g0.dtype), x1.astype(g0.dtype)
        s, y = x1 - x0, g1 - g0
        y_squared = product(d * (unit * y), unit * y)
        return product(g0, s), product(s, y), y_squared, abs(s), abs(y), abs(g1), abs(x1)

    weights = () if diagonal is None else (diagonal,)
    slope, bend, y_squared, length, change, end_length, x_length = vectors.sums(
        terms, start.x, start.grad, end.x, end.grad, *weights
    )
    # Convexity puts B(start; end) in [0, ⟨s, y⟩]. Values that disagree, or whose rounding
    # drowns that range, give way to the trapezoid rule, which is exact for quadratics.
    bregman = slope + bend - (end.value - start.value)
    rounding = 32 * eps * (abs(start.value) + abs(end.value))
    trusted = (bregman > 0) & (bregman < bend) & (bend > rounding)
    curvature = unit * vectors.ratio(unit * jnp.where(trusted, 2 * bregman, abs(bend)), y_squared)
    return Segment(
        slope=slope,
        bend=bend,
        rise=jnp.where(trusted, end.value - start.value, slope + bend / 2),
        curvature=jnp.where(bend == 0, jnp.inf, curvature),
        length=length,
        grad_length=end_length,
        x_length=x_length,
        change=change,
    )


def unseeded(x: Vector) -> Point:
    """x with no evaluation yet. The copy lets callers donate x and the state together."""
    return Point(
        x=jax.tree.map(jnp.copy, x),
        value=jnp.zeros((), vectors.real_dtype(x)),
        grad=wide_zeros(x),
    )


def wide_zeros(x: Vector) -> Vector:
    """Zeros like x, in at least float32."""
    real = vectors.real_dtype(x)

    def zeros(leaf: Array) -> Array:
        wide = jnp.result_type(real, 1j) if jnp.iscomplexobj(leaf) else real
        return jnp.zeros_like(leaf, wide)

    return jax.tree.map(zeros, x)
