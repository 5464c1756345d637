"""Five folds times twenty penalties of a softmax regression, in one sweep."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_wine

import accgraal_jax as ag

X, y = load_wine(return_X_y=True)
X = np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))]
grid = np.geomspace(1e-4, 1, 20)
folds, penalties = (a.ravel() for a in np.meshgrid(np.arange(5), grid))
training = np.arange(len(y)) % 5 != folds[:, None]


def loss(W: jax.Array, rows: jax.Array, penalty: float) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(X @ W, y)
    return jnp.mean(losses, where=rows) + penalty / 2 * jnp.sum(W**2)


sols = ag.sweep(loss, np.zeros((14, 3)), (training, penalties), in_axes=(None, (0, 0)))
scores = jax.vmap(loss, (0, 0, None))(sols.x, ~training, 0.0).reshape(20, 5).mean(axis=1)
print(sols.message)
print(f"Best penalty {grid[scores.argmin()]:.2g}, held-out loss {scores.min():.3f}")
