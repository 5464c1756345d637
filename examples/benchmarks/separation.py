"""Classifiers with three rows to each unknown, of which about two in five are separated by chance.

Levels and players then run off in groups, at different rates. Nonnegative least squares says which
fits have a minimiser.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import optimize, special

import accgraal_jax as ag
from examples.benchmarks import everyday

KINDS = (
    "logistic", "random start", "ridge", "probit", "squared hinge", "limited memory",
    "nonnegative", "L1", "equality", "projection",
)  # fmt: skip
DESIGNS = {
    "paired comparisons": 0.3, "two-way effects": 0.3, "dummies": 0.2, "plain": 0.1,
    "raw scales": 0.05, "splines": 0.05,
}  # fmt: skip
SIZE = 20


class Fit(NamedTuple):
    design: str
    is_separated: bool
    status: ag.Status


def logistic(w: Array, A: Array, ridge: Array) -> Array:
    """Each row of A has been multiplied by its label's sign."""
    return jnp.mean(jax.nn.softplus(-A @ w)) + ridge / 2 * w @ w


def probit(w: Array, A: Array, _: Array) -> Array:
    return -jnp.mean(jax.scipy.stats.norm.logcdf(A @ w))


def squared_hinge(w: Array, A: Array, _: Array) -> Array:
    return jnp.mean(jnp.maximum(1 - A @ w, 0) ** 2)


def separates(A: np.ndarray, lower: np.ndarray, upper: np.ndarray, E: np.ndarray) -> bool:
    """Whether some v within the bounds, with Ev = 0, widens one margin and narrows none.

    By Stiemke's lemma there is none just if weights of 1 or more balance the rows against the
    constraints. A linear program's tolerance would overlook a spline's small values.
    """
    units = np.eye(A.shape[1])
    rows = np.r_[A, units[np.equal(lower, 0)], -units[np.equal(upper, 0)], E, -E]
    M = np.r_[rows.T, 1e-14 * np.eye(len(rows))]  # or huge weights would balance by rounding
    b = np.r_[-A.sum(axis=0), np.zeros(len(rows))]
    return bool(np.linalg.norm(M @ optimize.nnls(M, b, maxiter=10_000)[0] - b) > 1e-4)


def fit(kind: str, seed: int) -> Fit:
    """Even seeds are in float32."""
    rng = np.random.default_rng(seed)
    design = str(rng.choice(list(DESIGNS), p=list(DESIGNS.values())))
    X = everyday.design(rng, design, 3 * SIZE, SIZE)
    signs = np.where(rng.random(len(X)) < special.expit(everyday.true_scores(rng, X)), 1, -1)
    A, penalised = signs[:, None] * X, rng.random(SIZE) < 0.5
    x0 = (kind == "random start") * rng.normal(size=SIZE) / abs(X).max(axis=0, initial=1)
    ridge = (kind == "ridge") * 10 ** rng.uniform(-8, -4)
    options: dict[str, Any] = {
        "limited memory": dict(metric="limited_memory"),
        "nonnegative": dict(bounds=(0, None)),
        "L1": dict(prox=ag.prox.l1(1e-3 * penalised)),
        "equality": dict(equality=(np.ones((1, SIZE)), np.zeros(1))),
        "projection": dict(prox=optax.projections.projection_non_negative),
    }.get(kind, {})
    fun = {"probit": probit, "squared hinge": squared_hinge}.get(kind, logistic)
    with jax.enable_x64(seed % 2 == 1):
        status = ag.Status(ag.minimize(fun, x0, (A, ridge), **options).status)

    upper = np.where(penalised & (kind == "L1"), 0, 1)
    lower = np.zeros(SIZE) if kind in ("nonnegative", "projection") else -upper
    E = np.full((1, SIZE), kind == "equality", float)
    has_minimiser = kind in ("ridge", "squared hinge") or not separates(A, lower, upper, E)
    return Fit(design, not has_minimiser, status)
