"""What two evaluations say about F = f + h between them, with guards against rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import detach
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Scalar, Vector, product, ratio


class Point(Saved):
    """A point with f's value, which is zero when not supplied, and f's gradient."""

    x: Vector
    value: Array
    grad: Vector

    @property
    def wide_x(self) -> Vector:
        """x in the gradient's precision, which is higher for 16-bit parameters."""
        return vectors.cast_like(self.x, self.grad)


class Subgradient(NamedTuple):
    """What is known of h on a segment."""

    xi: Vector  # ξ ∈ ∂h at the end
    start_value: Array
    end_value: Array


class Segment(NamedTuple):
    """From x̄ to x̃, with s = x̃ - x̄, y = g - ḡ and G = g + ξ. Norms are 1-norms."""

    slope: Array  # ⟨ḡ + ξ, s⟩
    sy: Array
    delta_f: Array  # F(x̃) - F(x̄)
    lam: Array  # Λ(x̄; x̃)
    overlap: Array  # ⟨ḡ + ξ, G⟩ / ‖G‖₂²
    bregman: Array  # B(x̄; x̃) / ‖G‖₂²
    s_norm: Array
    x_norm: Array  # of x̃
    residual: Array  # the norm of G

    @property
    def is_rounding(self) -> Array:
        """Whether the step is so short that its size adapts to noise, and so may be unstable."""
        return _is_short(self.s_norm, self.x_norm, float(jnp.finfo(self.sy.dtype).eps) ** 0.8)

    @property
    def is_settling(self) -> Array:
        return _is_settling(self.s_norm, self.x_norm)


def measure(
    start: Point,
    end: Point,
    residual: Array,
    value_eps: float | None,
    h: Subgradient | None = None,
    diagonal: Vector | None = None,
) -> Segment:
    """Measure the segment in one pass.

    `residual` is about the size of G, `value_eps` is the values' precision or None if there are
    none, and `diagonal` weights the squares of gradients.
    """
    eps = max(value_eps or 0.0, float(jnp.finfo(start.value.dtype).eps))
    scale = detach(ratio(1.0, residual, 1.0))  # ‖y‖² can overflow long before y does

    def terms(x0: Array, g0: Array, x1: Array, g1: Array, *rest: Array) -> tuple[Array, ...]:
        x0, x1 = x0.astype(g0.dtype), x1.astype(g0.dtype)
        u, G = (g0, g1) if h is None else (g0 + rest[0], g1 + rest[0])
        s, y = x1 - x0, g1 - g0

        def weighted(a: Array, b: Array) -> Array:
            return product(scale * a if diagonal is None else rest[-1] * (scale * a), scale * b)

        smooth = product(u, s), product(s, y), weighted(y, y), weighted(u, G), weighted(G, G)
        return *smooth, abs(s), abs(x1), abs(G), *(() if h is None else (g0 * s, abs(g1 * x1)))

    optional = (() if h is None else (h.xi,)) + (() if diagonal is None else (diagonal,))
    *products, s_norm, x_norm, end_residual = (
        totals := vectors.sums(terms, start.x, start.grad, end.x, end.grad, *optional)
    )[:8]
    slope, sy, yy, uG, GG = products
    f_slope = slope if h is None else totals[8]

    # Convexity puts B in [0, ⟨s, y⟩]. Values that disagree, or whose rounding drowns that range,
    # give way to the trapezoid rule, which is exact for quadratics.
    B = f_slope + sy - (end.value - start.value)
    trusted = (B > 0) & (sy > B) & (sy > 32 * eps * (abs(start.value) + abs(end.value)))
    B = jnp.where(trusted & (value_eps is not None), B, sy / 2)
    delta_f = slope + sy - B  # with ⟨ξ, s⟩ for the change in h, which is a bound free of rounding
    if h is not None:
        # A prox meets its constraints only to rounding, which shifts f by Σ|g·x| roundings.
        h_rise = h.end_value - h.start_value + 4 * eps * (abs(h.end_value) + totals[9])
        delta_f = jnp.minimum(delta_f, f_slope + sy - B + h_rise)

    B, yy, uG, GG = detach((abs(B), yy, uG, GG), _is_settling(s_norm, x_norm))
    return Segment(
        slope=slope,
        sy=sy,
        delta_f=delta_f,
        lam=jnp.where((sy == 0) | (yy == 0), jnp.inf, 2 * scale * ratio(scale * B, yy, 0.0)),
        overlap=ratio(uG, GG, 1.0),
        bregman=scale * ratio(scale * B, GG, 0.0),
        s_norm=s_norm,
        x_norm=x_norm,
        residual=end_residual,
    )


def _is_settling(s_norm: Array, x_norm: Array) -> Array:
    """Near the minimiser, step sizes have huge, erratic derivatives that say nothing of x."""
    return _is_short(s_norm, x_norm, 6 * float(jnp.finfo(s_norm.dtype).eps) ** (1 / 3))


def _is_short(s_norm: Array, x_norm: Array, share: float) -> Array:
    return s_norm <= share * x_norm + float(jnp.finfo(s_norm.dtype).tiny) ** 0.4


def scaled(factor: Scalar, lam: Array) -> Array:
    """factor·Λ, with a finite derivative where Λ is infinite."""
    infinite = lam == jnp.inf
    return jnp.where(infinite, jnp.inf, factor * jnp.where(infinite, 0, lam))


def bounded(eta: Array) -> Array:
    """Keep a step size normal, and H finite, however long a run goes on at the minimiser."""
    limits = jnp.finfo(eta.dtype)
    return jnp.clip(eta, limits.tiny * 4, limits.max * limits.eps**1.2)


def opening_step(x_norm: Array, residual: Array) -> Array:
    """A step size that moves x by a tenth of its size: a fixed one might not move it at all."""
    return ratio(0.1 * jnp.maximum(1, x_norm), residual, 1.0)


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
