"""Second derivatives at a point, from Hessian-vector products."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.vectors import Vector

Operator = Callable[[Vector], Vector]


def linearise(function: Operator, x: Vector, confine: Operator = lambda x: x) -> tuple[Vector, Operator]:
    """function(x) and its derivative there, by differences where JAX has no rule."""
    try:
        output, derivative = jax.linearize(function, x)
        _require_rules(derivative, x)
        return output, derivative
    except (TypeError, ValueError, NotImplementedError):
        output = function(x)

    def difference(v: Vector) -> Vector:
        # The step is relative to the entries that v moves.
        reach, size = vectors.sums(lambda x, v: (abs(x * v), v * v), x, v)
        floor = 1e-3 * vectors.ratio(vectors.largest(x), vectors.largest(v), 0.0)
        span = jnp.maximum(vectors.ratio(reach, size, 0.0), floor)
        h = jnp.finfo(size.dtype).eps ** (1 / 3) * jnp.where(span > 0, span, 1)
        ahead, behind = (function(confine(vectors.add_scaled(x, t, v))) for t in (h, -h))
        return vectors.scale(0.5 / h, vectors.sub(ahead, behind))

    return output, jax.custom_batching.sequential_vmap(difference)


def _require_rules(derivative: Operator, x: Vector) -> None:
    """A `custom_vjp` that reaches the derivative fails only once that is batched or run."""
    jax.eval_shape(jax.vmap(derivative), jax.tree.map(lambda x: x[None], x))


def reduced_hessian(H: Operator, P: Operator, steps: Vector) -> Operator:
    """K, from the Hessian H and the prox's derivative P.

    The optimality condition x = prox(x - steps·∇f(x)) linearises to (I - P + P·steps·H)d = b.
    With d = b + Pz this is the symmetric system Kz = P(b/steps - Hb).
    """

    def K(z: Vector) -> Vector:
        free = P(z)
        bent = jax.tree.map(jnp.divide, vectors.sub(z, free), steps)
        return P(vectors.add_scaled(bent, 1.0, H(free)))

    return K


class Inverse(NamedTuple):
    matrix: Array
    flat: Array  # whether some direction has no curvature, to rounding
    resolved: Array  # whether such directions stand clearly apart from the others
    flat_direction: Array  # one of them
    least_curvature: Array  # what that direction could show from its own inaccuracy


def invert(hessian: Array, unit: Array, flat_pivot: Array, ignored: Array) -> Inverse:
    """A positive definite inverse, by Gauss-Jordan sweeps with the largest pivot first.

    `unit` scales the Hessian to a unit diagonal. Pivots that are lost in rounding become
    `flat_pivot`; rows that are `ignored` do not count as flat.
    """
    size = len(unit)
    noise = 4 * size**0.5 * jnp.finfo(unit.dtype).eps
    index = jnp.arange(size)

    def sweep(_: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        A, remaining, pivots = carry  # `remaining` is the diagonal of the part not yet swept
        waiting = pivots < 0
        k = jnp.argmax(jnp.where(waiting, abs(remaining), -1))
        row, found, here = A[k], abs(remaining[k]), index == k
        pivot = jnp.where(found > noise, found, flat_pivot)
        scaled = jnp.where(here, -1, row) / pivot
        swept = jnp.where(here[None, :], scaled[:, None], A - jnp.outer(row, scaled))
        A = jnp.where(here[:, None], scaled[None, :], swept)
        return A, remaining - row * scaled, jnp.where(here, found, pivots)

    A = unit[:, None] * (hessian + hessian.T) / 2 * unit[None, :]
    A, _, pivots = lax.fori_loop(0, size, sweep, (A, jnp.diag(A), 0 * unit - 1))
    flat = (pivots <= noise) & ~ignored
    weakest = jnp.min(jnp.where(pivots > noise, pivots, 1))
    direction = flat_pivot * jnp.sum(A * jnp.where(flat, 2 + jnp.sin(index.astype(A.dtype)), 0)[None, :], axis=1)
    return Inverse(
        matrix=-unit[:, None] * (A + A.T) / 2 * unit[None, :],
        flat=jnp.any(flat),
        resolved=~jnp.any(flat) | (weakest > 100 * noise),
        flat_direction=unit * direction,
        least_curvature=(noise**2 / weakest) * jnp.sum(direction**2),
    )
