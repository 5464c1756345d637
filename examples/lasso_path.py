"""A lasso path on the diabetes table's raw features, with a free intercept, in one call."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import accgraal_jax as ag

jax.config.update("jax_enable_x64", True)
data = load_diabetes(scaled=False, as_frame=True)
strengths = np.geomspace(600, 0.05, 80)


def loss(params: dict[str, jax.Array], X: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2) / 2


x0, lasso = {"w": np.zeros(10), "b": 0}, ag.prox.l1({"w": strengths, "b": 0})
path = ag.path(loss, x0, (data.data, data.target), in_axes=None, prox=lasso, prox_axes=0)
print(path.message)
print("Features in use, at every tenth strength:", np.count_nonzero(path.x["w"][::10], axis=1))

figure, axis = plt.subplots(figsize=(7, 4), layout="constrained")
axis.semilogx(strengths, path.x["w"] * data.data.std().to_numpy(), label=data.feature_names)
axis.set(xlabel="L1 strength", ylabel="coefficient × the feature's deviation")
figure.legend(loc="outside right center")
figure.savefig("lasso_path.png", dpi=100)
print("Saved lasso_path.png")
