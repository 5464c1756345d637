"""A Flax model trained full-batch by an optax chain, with `accgraal` where `adam` would be."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import accgraal_jax as ag

images, labels = load_digits(return_X_y=True)
images, model = images / 16, nn.Dense(10)


def loss(params: optax.Params) -> jax.Array:
    logits = model.apply(params, images[:1400])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:1400]).mean()


@jax.jit
def step(state: TrainState) -> TrainState:
    return state.apply_gradients(grads=jax.grad(loss)(state.params))


optimizer = optax.chain(optax.add_decayed_weights(1e-3), ag.accgraal())
state = TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), images), tx=optimizer)
for _ in range(200):
    state = step(state)

params = ag.best_params(state.opt_state)
accuracy = jnp.mean(model.apply(params, images[1400:]).argmax(axis=1) == labels[1400:])
print(f"Training loss {loss(params):.4f}, test accuracy {accuracy:.3f}")
