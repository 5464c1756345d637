"""The objectives, each written as `fun(x, *args)` and shared by every solver."""

import jax
import jax.numpy as jnp
from jax import Array


def logistic(w: Array, X: Array, signs: Array, penalty: Array) -> Array:
    return jnp.mean(jnp.logaddexp(0, -signs * (X @ w))) + penalty / 2 * jnp.sum(w**2)


def softmax(W: Array, X: Array, labels: Array, penalty: Array) -> Array:
    scores = X @ W
    losses = jax.nn.logsumexp(scores, axis=1) - jnp.sum(scores * labels, axis=1)
    return jnp.mean(losses) + penalty / 2 * jnp.sum(W**2)


def poisson(w: Array, X: Array, counts: Array, weights: Array) -> Array:
    scores = X @ w
    return jnp.mean(weights * (jnp.exp(scores) - counts * scores))


def huber(w: Array, X: Array, y: Array, width: Array) -> Array:
    residual = jnp.abs(X @ w - y)
    return jnp.mean(jnp.where(residual <= width, residual**2 / 2, width * (residual - width / 2)))


def least_squares(w: Array, X: Array, y: Array) -> Array:
    return jnp.mean((X @ w - y) ** 2) / 2


def quadratic(x: Array, A: Array, b: Array) -> Array:
    return x @ (A @ x) / 2 - b @ x


def log_sum_exp(x: Array, A: Array, b: Array, smoothing: Array) -> Array:
    return smoothing * jax.nn.logsumexp((A @ x - b) / smoothing)


def transport(v: Array, cost: Array, source: Array, target: Array, entropy: Array) -> Array:
    """The semi-dual of entropic optimal transport."""
    return entropy * source @ jax.nn.logsumexp((v - cost) / entropy, axis=1) - target @ v


def restoration(image: Array, observed: Array, mask: Array, weight: Array) -> Array:
    """Denoising, or with holes in the mask inpainting, by smoothed total variation."""
    edges = sum(jnp.sum(jnp.sqrt(jnp.diff(image, axis=axis) ** 2 + 1e-3)) for axis in (0, 1))
    return jnp.sum(mask * (image - observed) ** 2) / 2 + weight * edges


def ridge(W: Array, X: Array, Y: Array, penalty: Array) -> Array:
    """With one response or many."""
    return jnp.sum((X @ W - Y) ** 2) / (2 * len(X)) + penalty / 2 * jnp.sum(W**2)


def text(w: Array, words: Array, weights: Array, signs: Array, penalty: Array) -> Array:
    """Logistic regression on sparse rows, each given by its columns and their values."""
    scores = jnp.sum(weights * w[words], axis=1)
    return jnp.mean(jnp.logaddexp(0, -signs * scores)) + penalty / 2 * jnp.sum(w**2)


def kernel_logistic(a: Array, K: Array, signs: Array, penalty: Array) -> Array:
    scores = K @ a
    return jnp.mean(jnp.logaddexp(0, -signs * scores)) + penalty / 2 * a @ scores


def deblurring(image: Array, observed: Array, blur: Array, weight: Array) -> Array:
    """A separable blur, with smoothed total variation."""
    edges = sum(jnp.sum(jnp.sqrt(jnp.diff(image, axis=axis) ** 2 + 1e-3)) for axis in (0, 1))
    return jnp.sum((blur @ image @ blur.T - observed) ** 2) / 2 + weight * edges


def membrane(height: Array, load: Array, stiffening: Array) -> Array:
    """A loaded membrane on a grid, clamped at its edge."""
    slopes = (jnp.diff(jnp.pad(height, 1), axis=axis) for axis in (0, 1))
    stretch = sum(jnp.sum(slope**2) for slope in slopes) / 2
    return stretch + jnp.sum(stiffening * height**4 - load * height)
