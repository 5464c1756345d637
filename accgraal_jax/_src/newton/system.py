"""The Newton system of f + h at a point, in variables scaled to give it a diagonal near 1."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled, Penalty, Separable, is_held
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Dense, Metric
from accgraal_jax._src.newton import linearisation
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.termination.constants import HELD_ROUNDINGS, VERTEX
from accgraal_jax._src.vectors import Vector, divide, mul


class NewtonSystem(NamedTuple):
    """The Newton step is scaling·(offset + free(z)), where Kz = rhs."""

    K: Operator
    rhs: Vector
    scaling: Vector
    free: Operator  # the prox's derivative
    offset: Vector
    land: Callable[[Vector], tuple[Vector, Vector | None]]  # z to a feasible point, and its ξ
    held: Vector | None  # the entries on a bound or at zero, if h is separable
    shortfall: Array | float = 1.0  # the most by which a free entry's step is under Jacobi's

    def preconditioner(self, metric: Metric) -> Operator:
        if metric is None:
            return lambda r: r
        if self.held is not None and isinstance(metric, Dense):
            metric = metric.restrict(self.held)
        return lambda r: self.free(divide(metric.apply(divide(r, self.scaling)), self.scaling))


def reduced_hessian(H: Operator, P: Operator, u: Vector) -> tuple[Operator, Operator]:
    """K and the scaled P, from the Hessian H and the derivative P of the prox with steps u².

    In scaled variables, x = prox(x - ∇f(x)) linearises to (I - P + PH)d = b. With d = b + Pz
    that is the symmetric system Kz = P(b - Hb).
    """

    def free(z: Vector) -> Vector:
        return divide(P(mul(u, z)), u)

    def K(z: Vector) -> Vector:
        d = free(z)
        return free(vectors.add_scaled(vectors.sub(z, d), 1.0, mul(u, H(mul(u, d)))))

    return K, free


def at(point: Point, H: Operator, penalty: Penalty | None, u: Vector) -> NewtonSystem:
    """`u` is the Jacobi scaling."""
    if isinstance(penalty, Coupled):
        return _coupled(point, H, penalty, u)
    x, slope, held = point.x, point.grad, None
    if isinstance(penalty, Separable):
        slope, lower, upper = penalty.face(x, slope)
        held = jax.tree.map(is_held, x, slope, lower, upper, _least_pull(point, u))

    def free(z: Vector) -> Vector:
        return z if held is None else jax.tree.map(lambda h, z: jnp.where(h, 0, z), held, z)

    def land(z: Vector) -> tuple[Vector, None]:
        end = jax.tree.map(lambda x, u, z: x + u * z, x, u, z)
        return end if held is None else _within(x, end, free(slope), lower, upper), None

    def K(z: Vector) -> Vector:
        return free(mul(u, H(mul(u, free(z)))))

    rhs = free(vectors.scale(-1.0, mul(u, slope)))
    return NewtonSystem(K, rhs, u, free, vectors.scale(0.0, x), land, held)


def _least_pull(point: Point, u: Vector) -> Vector:
    """That releases an entry from a limit. A weaker one may be the gradient's rounding."""
    size = vectors.largest(divide(point.x, u))
    rounding = HELD_ROUNDINGS * jnp.finfo(size.dtype).eps
    return jax.tree.map(lambda g, u: rounding * (abs(g) + size / u), point.grad, u)


def _within(x: Vector, end: Vector, slope: Vector, lower: Vector, upper: Vector) -> Vector:
    """Clip a step to the box, or if that changes its slope by half, stop at the first limit."""

    def share(x: Array, end: Array, clipped: Array) -> Array:
        return jnp.where(clipped == x, 1, vectors.ratio(abs(clipped - x), abs(end - x), 1.0))

    def stop(x: Array, end: Array, clipped: Array, share: Array) -> Array:
        return jnp.where((share <= t) | (clipped == x), clipped, x + t * (end - x))

    clipped = jax.tree.map(jnp.clip, end, lower, upper)
    whole, cut = vectors.sums(lambda g, x, e, c: (g * (e - x), g * (e - c)), slope, x, end, clipped)
    shares = jax.tree.map(share, x, end, clipped)
    first = jax.tree.reduce(jnp.minimum, jax.tree.map(lambda s: jnp.min(s, initial=1), shares))
    t = jnp.where(2 * abs(cut) <= abs(whole), 1, first)
    return jax.tree.map(stop, x, end, clipped, shares)


def _coupled(point: Point, H: Operator, penalty: Coupled, jacobi: Vector) -> NewtonSystem:
    """The prox takes only the steps that it admits, but an entry that h ignores keeps its own."""
    x, g, own = point.x, point.grad, mul(jacobi, jacobi)
    admitted, least = penalty.admit(own), _least_pull(point, jacobi)
    v = jax.tree.map(
        lambda x, g, least, t: jnp.where(abs(g) <= least, x, x - t * g), x, g, least, admitted
    )

    def prox(v: Vector) -> Vector:
        return penalty.prox(v, admitted)

    landing, P = (linearisation.of_custom_prox if penalty.is_custom else jax.linearize)(prox, v)
    r = vectors.random_signs(v, jnp.int32(0))
    Pr = P(r)
    # A faint penalty rounds away at a short step, so it must leave x alone at the longest too.
    far = penalty.prox(x, jax.tree.map(lambda t: jnp.full_like(t, vectors.largest(own)), own))
    ignored = jax.tree.map(lambda r, Pr, x, far: (r == Pr) & (x == far), r, Pr, x, far)
    steps = jax.tree.map(jnp.where, ignored, own, admitted)
    u = jax.tree.map(jnp.sqrt, steps)

    K, free = reduced_hessian(H, P, u)
    b = divide(vectors.sub(landing, x), u)
    # What v lacks of the gradient step, such as a pull that is too small to move x.
    rest = jax.tree.map(lambda x, v, g, u: (x - v) / u - u * g, x, v, g, u)
    rhs = free(vectors.sub(vectors.add_scaled(b, 1.0, rest), mul(u, H(mul(u, b)))))

    def land(z: Vector) -> tuple[Vector, Vector]:
        moved = vectors.add_scaled(v, 1.0, mul(u, z))
        end = prox(moved)
        return end, divide(vectors.sub(moved, end), steps)

    # At a vertex P is zero but for rounding, which would pass for a slope on flat ground.
    moves = vectors.largest(Pr) > jnp.finfo(point.value.dtype).eps ** VERTEX
    rhs = jax.tree.map(lambda r: jnp.where(moves, r, 0), rhs)
    shortfall = jax.tree.map(lambda own, t, Pr: jnp.where(Pr == 0, 1, own / t), own, steps, Pr)
    return NewtonSystem(K, rhs, u, free, b, land, None, vectors.largest(shortfall))
