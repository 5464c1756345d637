"""Tune a ridge penalty by the gradient of the validation loss, through the inner solve."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_breast_cancer

import accgraal_jax as ag

X, y = load_breast_cancer(return_X_y=True)
margins = (2 * y - 1)[:, None] * (X - X.mean(0)) / X.std(0)


def loss(w: jax.Array, rows: jax.Array, penalty: jax.Array | float) -> jax.Array:
    return jnp.mean(jnp.logaddexp(0, -rows @ w)) + penalty / 2 * w @ w


@jax.jit
@jax.value_and_grad
def validation_loss(log_penalty: jax.Array) -> jax.Array:
    sol = ag.minimize(loss, np.zeros(30), (margins[::2], jnp.exp(log_penalty)))
    return loss(sol.x, margins[1::2], 0.0)


optimizer, log_penalty = ag.accgraal(), jnp.zeros(())
state = optimizer.init(log_penalty)
print(f"Penalty 1: validation loss {validation_loss(log_penalty)[0]:.4f}")
for _ in range(40):
    value, grad = validation_loss(log_penalty)
    update, state = optimizer.update(grad, state, log_penalty, value=value)
    log_penalty = optax.apply_updates(log_penalty, update)

best = ag.best_params(state)
print(f"Penalty {jnp.exp(best):.3g}: validation loss {validation_loss(best)[0]:.4f}")
