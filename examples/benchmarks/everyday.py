"""Seeded models of the kinds that people fit, most of them singular or badly scaled."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import interpolate, special

import accgraal_jax as ag
from examples.benchmarks import objectives

SIZES = {5: 0.25, 20: 0.35, 60: 0.24, 320: 0.155, 3000: 0.005}  # unknowns, and their shares
ROWS = {5: 400, 20: 1000, 60: 1500, 320: 4000, 3000: 7000}
LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "squares": lambda z, y: (z - y) ** 2 / 2,
    "logistic": lambda z, y: jnp.logaddexp(0, z) - y * z,
    "poisson": lambda z, y: jnp.exp(z) - y * z,
    "huber": lambda z, y: jnp.where(abs(z - y) <= 1, (z - y) ** 2 / 2, abs(z - y) - 0.5),
    "squared hinge": lambda z, y: jnp.maximum(1 - (2 * y - 1) * z, 0) ** 2,
}
DESIGNS = (
    "plain", "raw scales", "dummies", "splines", "duplicated", "constant", "years",
    "paired comparisons", "two-way effects", "wide",
)  # fmt: skip


def glm(w: Array, X: Array, y: Array, loss: Array, ridge: Array) -> Array:
    return jnp.mean(lax.switch(loss, list(LOSSES.values()), X @ w, y)) + ridge / 2 * w @ w


def cox(w: Array, X: Array, events: Array) -> Array:
    """Rows are in order of falling time, so each one's risk set is the rows up to it."""
    scores = X @ w
    top = lax.stop_gradient(jnp.max(scores))
    return jnp.mean(events * (jnp.log(jnp.cumsum(jnp.exp(scores - top))) + top - scores))


@dataclass(frozen=True)
class Model:
    description: str
    fun: Callable[..., Array]
    x0: np.ndarray
    args: tuple[Any, ...]
    l1: np.ndarray | None  # a penalised model has both; either may be slack
    bounds: tuple[float, float] | None
    may_separate: bool

    def solve(self, **options: Any) -> ag.Solution:
        prox = None if self.l1 is None else ag.prox.l1(self.l1)
        with jax.enable_x64(self.x0.dtype == np.float64):
            sol = ag.minimize(
                self.fun, self.x0, self.args, prox=prox, bounds=self.bounds, **options
            )
            return jax.device_get(sol)


def design(rng: np.random.Generator, kind: str, rows: int, n: int) -> np.ndarray:
    """The first column is the intercept, except for paired comparisons."""

    def factor(levels: int) -> np.ndarray:
        return np.eye(levels)[rng.permutation(rows) % levels]

    X = rng.normal(size=(rows, n)) + rng.choice([0, 0.5]) * rng.normal(size=(rows, 1))
    X[:, 0] = 1
    if kind == "raw scales":
        X[:, 1:] = (X[:, 1:] + rng.uniform(0, 3, n - 1)) * 10 ** rng.uniform(-2, 3, n - 1)
    elif kind == "dummies":
        block = np.hstack([factor(k) for k in ([3] if n < 10 else [n // 3, n // 4, 2])])
        X[:, 1 : 1 + block.shape[1]] = block
    elif kind == "splines":
        count = min(n - 1, 12)
        knots = np.r_[[0] * 3, np.linspace(0, 1, count - 2), [1] * 3]
        X[:, 1 : 1 + count] = interpolate.BSpline.design_matrix(
            rng.random(rows), knots, 3
        ).toarray()
    elif kind == "duplicated":
        X[:, -1], X[:, -2] = X[:, 1], X[:, 1] + 2 * X[:, 2]
    elif kind == "constant":
        X[:, -1], X[:, -2] = 0, 3
    elif kind == "years":
        X[:, 1] = rng.integers(rng.choice([1950, 1990, 2010]), 2025, rows)
    elif kind == "paired comparisons":
        first = rng.permutation(rows) % n
        X = np.eye(n)[first] - np.eye(n)[(first + rng.integers(1, n, rows)) % n]
    elif kind == "two-way effects":
        X[:, 1:] = np.c_[factor((n - 1) // 2), factor(n // 2)]
    return X


def true_scores(rng: np.random.Generator, X: np.ndarray, *columns: int) -> np.ndarray:
    """True scores with a spread of about 1."""
    spread = np.where(X.std(0) > 0, X.std(0), np.inf)
    scores = (X - X.mean(0)) / spread @ rng.normal(size=(X.shape[1], *columns))
    return scores / scores.std()


def _glm(
    rng: np.random.Generator, n: int, separated: bool
) -> tuple[str, Any, tuple[int, ...], Any]:
    kind = rng.choice(DESIGNS)
    loss = rng.choice(["logistic", "poisson"] if separated else list(LOSSES))
    X = design(rng, kind, n // 2 + 1 if kind == "wide" else ROWS[n], n)
    z = true_scores(rng, X)
    y = {
        "squares": (z + 2 + rng.normal(size=len(z))) * 10 ** rng.uniform(-2, 4),
        "poisson": rng.poisson(np.exp(z / 2 + rng.uniform(1, 4))),
        "huber": 3 * z + rng.standard_t(3, len(z)),
    }.get(loss, rng.random(len(z)) < special.expit(z))
    y = y.astype(float)
    y[:2] = y[:2] if loss in ("squares", "poisson", "huber") else (0, 1)
    if separated:  # one level, or a whole half-space, has only one outcome
        if kind in ("dummies", "two-way effects", "paired comparisons"):
            level = X[:, 1] != 0
            y[level] = (X[level, 1] > 0) * (loss == "logistic")
        elif loss == "logistic" and rng.random() < 0.5:
            y = 1.0 * (z > 0)
        else:
            X[:, -1] = np.arange(len(y)) < max(len(y) // 20, 1)
            y[X[:, -1] == 1] = loss == "logistic"
    ridge = 0.0 if separated else rng.choice([0, 0, 0, 1e-2])
    args = X, y, np.int32(list(LOSSES).index(loss)), ridge
    return f"{loss}, {kind}, ridge {ridge}", glm, (n,), args


def _softmax(rng: np.random.Generator, n: int, separated: bool) -> tuple[str, Any, Any, Any]:
    kind, classes = rng.choice(["plain", "raw scales", "dummies", "duplicated"]), 4
    X = design(rng, kind, ROWS[n], max(n // classes, 5))
    scores = true_scores(rng, X, classes) + rng.gumbel(size=(len(X), classes))
    if separated:  # one class stands apart
        scores[:, 0] = np.where(X[:, 1] > np.quantile(X[:, 1], 0.6), np.inf, -np.inf)
    ridge = 0.0 if separated else rng.choice([0, 1e-3])
    args = X, np.eye(classes)[scores.argmax(1)], ridge
    return f"softmax, {kind}, ridge {ridge}", objectives.softmax, (X.shape[1], classes), args


def _cox(rng: np.random.Generator, n: int, separated: bool) -> tuple[str, Any, Any, Any]:
    kind = rng.choice(["plain", "raw scales", "dummies"])
    X = design(rng, kind, ROWS[n], n + 1)[:, 1:]
    X = X[np.argsort(-rng.exponential(np.exp(-true_scores(rng, X))))]
    events = 1.0 * (rng.random(len(X)) < 0.7)
    if separated:  # one group has no events
        X[:, -1] = np.arange(len(X)) % 20 == 7
        events[X[:, -1] == 1] = 0
    return f"cox, {kind}", cox, (n,), (X, events)


def _transport(rng: np.random.Generator, n: int, separated: bool) -> tuple[str, Any, Any, Any]:
    n, entropy = min(n, 320), rng.choice([0.02, 0.1, 1])
    cost = np.sum((rng.random((n, 1, 2)) - rng.random((1, n, 2))) ** 2, axis=2)
    weights = np.full((2, n), 1 / n) if rng.random() < 0.5 else rng.dirichlet(np.full(n, 5), 2)
    return f"transport, entropy {entropy}", objectives.transport, (n,), (cost, *weights, entropy)


@functools.partial(jax.jit, static_argnums=0)
def _gradient(fun: Callable[..., Array], x: Array, args: Any) -> Array:
    return jax.grad(fun)(x, *args)


def size(rng: np.random.Generator, sizes: tuple[int, ...] | None) -> int:
    """A model's first draw."""
    return int(rng.choice(sizes) if sizes else rng.choice(list(SIZES), p=list(SIZES.values())))


def draw(seed: int, sizes: tuple[int, ...] | None = None) -> Model:
    rng = np.random.default_rng(seed)
    dtype = (np.float32, np.float64)[seed % 2]
    n = size(rng, sizes)
    family = rng.choice([_glm, _softmax, _cox, _transport], p=[0.7, 0.12, 0.1, 0.08])
    penalty = rng.choice(["none", "L1", "bounds", "L1 and bounds"], p=[0.6, 0.2, 0.12, 0.08])
    separated = penalty == "none" and family is not _transport and rng.random() < 0.15
    name, fun, shape, args = family(rng, n, separated)
    args = tuple(a if isinstance(a, np.integer) else np.asarray(a, dtype) for a in args)
    x0, l1, bounds = np.zeros(shape, dtype), None, None
    if penalty != "none":
        with jax.enable_x64(dtype is np.float64):
            slope = np.abs(_gradient(fun, x0, args))
        l1 = np.full(shape, ("L1" in penalty) * slope[1:].mean() * 10 ** rng.uniform(-2, 0), dtype)
        l1[0] *= family in (_cox, _transport)  # a free intercept
        bounds = (-np.inf, np.inf)
        if "bounds" in penalty:
            bounds = (rng.choice([0, -0.1]), rng.choice([0.3, 1]))
    description = f"seed {seed}: {dtype.__name__}, n={x0.size}, {name}, penalty {penalty}"
    likelihood = any(word in name for word in ("logistic", "poisson", "softmax", "cox"))
    may_separate = likelihood and penalty == "none" and not name.endswith("1")
    return Model(description + ", separated" * separated, fun, x0, args, l1, bounds, may_separate)
