"""Leaps: epochs of one step in the full metric, which are quasi-Newton steps."""

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Separable
from accgraal_jax.metrics import Dense, LimitedMemory
from accgraal_jax.vectors import Vector


def query(
    x_bar: Vector,
    grad: Vector,
    metric: Dense | LimitedMemory,
    penalty: Separable | None,
    step: Array,
    reach: Array,
) -> tuple[Vector, Array, Array]:
    """x̄ - t·Mḡ for the largest t ≤ step within reach, the move's length, and ⟨ḡ, Mḡ⟩.

    With a penalty the move keeps to one face, where the penalty is linear. Where rounding has
    left M indefinite there is no move, and the last result is -1.
    """
    if penalty is None:
        move = vectors.scale(-1.0, metric.apply(grad))
    else:
        grad, lower, upper = penalty.face(x_bar, grad)
        room = vectors.sub(lower, x_bar), vectors.sub(upper, x_bar)
        move = metric.descend_within(grad, *room)
    length, promise = vectors.sums(lambda d, g: (abs(d), -d * g), move, grad)
    sound = (promise > 0) & (length < jnp.inf)
    t = jnp.minimum(step, vectors.ratio(reach, length))
    move = jax.tree.map(lambda d: jnp.where(sound, t * d, 0), move)
    x_tilde = vectors.add_scaled(x_bar, 1.0, move)
    if penalty is not None:
        x_tilde = jax.tree.map(_land, x_tilde, move, lower, upper, *room)
    return x_tilde, jnp.where(sound, t * length, reach / 4), jnp.where(sound, promise, -1)


def _land(x: Array, move: Array, lower: Array, upper: Array, below: Array, above: Array) -> Array:
    """Put entries that reach a limit exactly on it."""
    inside = jnp.clip(x, lower, upper)
    return jnp.where(move <= below, lower, jnp.where(move >= above, upper, inside))
