"""Logistic regression on raw features: one fit, then a path of 128 penalties in one call."""

import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression

import accgraal_jax as ag

jax.config.update("jax_enable_x64", True)
X, y = load_breast_cancer(return_X_y=True)  # its columns' scales run from 1e-3 to 1e3
penalties = np.geomspace(1e-4, 1, 128)


def loss(params: dict[str, jax.Array], X: jax.Array, y: jax.Array, penalty: float) -> jax.Array:
    margins = (2 * y - 1) * (X @ params["w"] + params["b"])
    return jnp.mean(jnp.logaddexp(0, -margins)) + penalty / 2 * jnp.sum(params["w"] ** 2)


def fit(penalty: float) -> ag.Solution:
    start = {"w": np.zeros(30), "b": 0.0}
    return ag.minimize(loss, start, (X, y, penalty), history=True, max_steps=300)


def warm(solve: Callable[[], ag.Solution]) -> tuple[ag.Solution, float]:
    """The solution, and the milliseconds that it takes once compiled."""
    jax.block_until_ready(solve())
    start = time.perf_counter()
    return jax.block_until_ready(solve()), 1e3 * (time.perf_counter() - start)


def reference(penalty: float) -> LogisticRegression:
    return LogisticRegression(alpha=penalty * len(y), solver="newton-cholesky", tol=1e-12).fit(X, y)


sol, milliseconds = warm(lambda: fit(0.01))
model = reference(0.01)
accuracy = np.mean((X @ sol.x["w"] + sol.x["b"] > 0) == y)
print(sol.message)
print(
    f"One fit: {sol.num_evals} evaluations, {sol.num_hvps} Hessian products, {milliseconds:.1f} ms"
)
print(f"  accuracy {accuracy:.4f}; scikit-learn's {model.score(X, y):.4f}")
print(f"  largest difference in a coefficient: {abs(sol.x['w'] - model.coef_[0]).max():.1e}")

fit_path = jax.jit(jax.vmap(fit))
path, milliseconds = warm(lambda: fit_path(penalties))
difference = abs(path.x["w"][::8] - np.array([reference(p).coef_[0] for p in penalties[::8]])).max()
print(f"Path: {path.success.sum()} of 128 solved in {milliseconds:.0f} ms")
print(f"  {path.num_evals.mean():.0f} evaluations each")
print(f"  largest difference from scikit-learn, on every eighth: {difference:.1e}")

every_eighth = jax.tree.map(lambda lanes: lanes[::8], path)
ag.plot({"the path": every_eighth, "penalty 0.01": sol}).savefig("breast_cancer.png", dpi=100)
print("Saved breast_cancer.png")
