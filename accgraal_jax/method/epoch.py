"""The one-call recursion: the part of the method that the certificate is about.

`direction` is a gradient multiplied by the epoch's metric, and `prox(v, η)` is the proximal
map of ηh in that metric, or the identity.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method.constants import OneCallConstants
from accgraal_jax.records import Record
from accgraal_jax.vectors import Vector

Prox = Callable[[Vector, Array], Vector]


class Epoch(Record):
    x: Vector
    eta: Array
    H: Array


def begin(x_bar: Vector, direction: Vector, eta: Array, prox: Prox) -> Epoch:
    return Epoch(x=prox(vectors.add_scaled(x_bar, -eta, direction), eta), eta=eta, H=eta)


def query(
    epoch: Epoch, x_bar: Vector, direction: Vector, prox: Prox, c: OneCallConstants
) -> Vector:
    """x̃, from the direction at x̄."""
    a = c.q * epoch.eta
    alpha = a / (epoch.H + a)
    x_hat = prox(vectors.add_scaled(epoch.x, -c.theta * epoch.eta, direction), c.theta * epoch.eta)
    return vectors.blend(alpha, x_hat, x_bar)


def advance(
    epoch: Epoch, direction: Vector, curvature: Array, prox: Prox, c: OneCallConstants
) -> Epoch:
    """The gradient step, from the direction at x̃ and the curvature Λ(x̄; x̃)."""
    a = c.q * epoch.eta
    eta = bounded(jnp.fmin(a, c.kappa * (epoch.H / a) * curvature))
    x = prox(vectors.add_scaled(epoch.x, -eta, direction), eta)
    return Epoch(x=x, eta=eta, H=epoch.H + eta)


def first_move(c: OneCallConstants) -> Array | float:
    """The t/η₀ for which an epoch's first query is x̄ - t·direction."""
    return c.q * (1 + c.theta) / (1 + c.q)


def bounded(eta: Array) -> Array:
    """Keep a step size normal, and H finite, however long a run goes on at the minimiser."""
    limits = jnp.finfo(eta.dtype)
    return jnp.clip(eta, limits.tiny * 4, limits.max * limits.eps**1.2)
