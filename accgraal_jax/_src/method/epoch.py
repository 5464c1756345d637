"""The one-call recursion for F = f + h: the part of the method that the certificate is about.

`direction` is a gradient times the epoch's metric, and `prox(v, τ)` is the proximal map of τh in
that metric.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.segment import Segment, bounded, scaled
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Scalar, Vector

GAMMA = 0.7  # by measurement; the proofs hold for any
KAPPA = 3 / 4


class Epoch(Saved):
    """While H = 0 the epoch has not begun, and x̄ stands for x."""

    x: Vector
    eta: Array
    H: Array


def coefficients(epoch: Epoch, gamma: Scalar) -> tuple[Array, Array, Array]:
    """a, α and τ."""
    a = (1 + gamma) * epoch.eta
    alpha = jnp.where(epoch.H > 0, vectors.ratio(a, epoch.H + a, 1.0), 1)
    return a, alpha, alpha * epoch.eta


def query(
    epoch: Epoch,
    x_bar: Vector,
    direction: Vector,
    prox: Callable[[Vector, Array], Vector] | None,
    gamma: Scalar,
) -> tuple[Vector, Vector | None]:
    """x̃, and the metric times ξ ∈ ∂h(x̃), from the direction of ḡ."""
    _, alpha, tau = coefficients(epoch, gamma)
    alpha = jnp.where(epoch.H > 0, alpha, 0)
    v = vectors.add_scaled(vectors.blend(alpha, epoch.x, x_bar), -tau, direction)
    if prox is None:
        return v, None
    x_tilde = prox(v, tau)
    return x_tilde, vectors.scale(vectors.ratio(1.0, tau, 0.0), vectors.sub(v, x_tilde))


def weight(epoch: Epoch, seen: Segment, a: Array) -> Array:
    """w: the largest weight for G, up to a, that keeps the certificate."""
    return jnp.clip(2 * (epoch.eta * seen.overlap + epoch.H / a * seen.bregman), 0, a)


def advance(epoch: Epoch, x_bar: Vector, direction: Vector, seen: Segment, gamma: Scalar) -> Epoch:
    """The gradient step, from the direction of G. `x_bar` is the point that gave the query."""
    eta, H = epoch.eta, epoch.H
    a, _, _ = coefficients(epoch, gamma)
    w = weight(epoch, seen, a)
    # η is paid for by w, or else halves. The floor keeps one steep wall from collapsing it.
    most = jnp.minimum(a, jnp.maximum(w, eta / 2))
    new_eta = jnp.clip(scaled(KAPPA * jnp.maximum(H, a) / a, seen.lam), eta / 10, most)
    x = vectors.add_scaled(vectors.where(H > 0, epoch.x, x_bar), -w, direction)
    return Epoch(x=x, eta=bounded(new_eta), H=jnp.where(H + w >= eta / 2, H + w, 0))
