"""Second derivatives at a point, from Hessian-vector products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from accgraal_jax import vectors
from accgraal_jax.vectors import Vector

Operator = Callable[[Vector], Vector]


def linearise(
    function: Operator, x: Vector, confine: Operator = lambda x: x
) -> tuple[Vector, Operator]:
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
        bent = vectors.divide(vectors.sub(z, free), steps)
        return P(vectors.add_scaled(bent, 1.0, H(free)))

    return K
