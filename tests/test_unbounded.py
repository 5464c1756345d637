"""Everyday mistakes that leave f unbounded, and their neighbours that have a minimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from examples.benchmarks.objectives import transport

pytestmark = pytest.mark.usefixtures("both_dtypes")


def quadratic(x, Q, b):
    return x @ Q @ x / 2 - b @ x


def log_partition(t, features, moments):
    return jax.nn.logsumexp(features @ t) - moments @ t


def transport_between(rng, n, mass=1):
    p, q = rng.random((2, n, 2))
    source, target = rng.dirichlet(np.full(n, 5.0), 2)
    return ((p[:, None] - q) ** 2).sum(-1), source, mass * target


def unequal_masses(rng):
    args = transport_between(rng, 6, rng.choice([0.9, 1.001, 2]))
    return ag.minimize(transport, np.zeros(6), (*args, rng.choice([0.02, 0.1, 1])))


def unreachable_moment(rng):
    features = rng.random((60, 6))
    return ag.minimize(log_partition, np.zeros(6), (features, np.r_[1.01, features.mean(0)[1:]]))


def arbitrage(rng):
    factors, budget = rng.normal(size=(4, 6)), (np.ones((1, 6)), np.ones(1))
    args = factors.T @ factors, rng.normal(size=6)
    return ag.minimize(quadratic, np.zeros(6), args, equality=budget)


def support_vectors(rng, C=np.inf):
    """The dual, where one point has both labels."""
    X = rng.normal(size=(6, 2))
    X[0] = X[1]
    Z = X * np.c_[[1, -1] * 3]
    return ag.minimize(quadratic, np.zeros(6), (Z @ Z.T, np.ones(6)), bounds=(0, C))


@pytest.mark.parametrize("fit", [unequal_masses, unreachable_moment, arbitrage, support_vectors])
def test_a_mistake_in_the_model_gives_no_minimiser(fit):
    for seed in range(40):
        assert fit(np.random.default_rng(seed)).status == ag.Status.NO_MINIMISER, seed


def test_a_far_bound_ends_the_fall():
    for seed in range(40):
        sol = support_vectors(np.random.default_rng(seed), C=1e8)
        assert sol.status != ag.Status.NO_MINIMISER and sol.x.max() > 1e5, seed


def test_normal_equations_with_a_raw_year_have_a_minimiser():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = np.c_[np.ones(500), 2000 + rng.integers(3, size=500), rng.normal(size=(500, 4))]
        y = (X - X.mean(0)) @ rng.normal(size=6) + rng.normal(size=500)
        sol = ag.minimize(quadratic, np.zeros(6), (X.T @ X, X.T @ y))
        assert sol.status in (ag.Status.SUCCESS, ag.Status.STALLED), seed
        if jax.config.jax_enable_x64:
            np.testing.assert_allclose(sol.x, np.linalg.lstsq(X, y)[0], rtol=1e-4, atol=1e-5)


def test_masses_that_differ_by_rounding_are_equal():
    for seed in range(15):
        for entropy in [0.003, 0.01, 1.0]:
            args = transport_between(np.random.default_rng([seed, 300]), 300)
            sol = ag.minimize(transport, np.zeros(300), (*args, entropy))
            assert sol.success and abs(sol.x.mean()) < 3, (seed, entropy)


def test_a_search_that_goes_astray_on_a_small_transport_is_no_fall():
    for seed in range(400):
        args = transport_between(np.random.default_rng([seed, 5]), 5)
        assert ag.minimize(transport, np.zeros(5), (*args, 0.01)).success, seed


@pytest.mark.parametrize("kind", ["plain", "group lasso", "nuclear", "equality", "projection"])
def test_a_fall_that_ends_in_a_straight_line(kind):
    def fun(W, A, b, slope, steeper):
        fall = slope @ W.ravel()
        return jnp.sum((A @ W.ravel() - b) ** 2) / 2 + fall + steeper * jax.nn.softplus(fall)

    for seed in range(48):
        rng = np.random.default_rng(seed)
        ray = abs(rng.normal(size=9)) if seed % 2 else np.eye(9)[0]
        ray /= np.linalg.norm(ray)
        A, E = (rng.normal(size=(k, 9)) @ (np.eye(9) - np.outer(ray, ray)) for k in (8, 2))
        options = {
            "plain": {},
            "group lasso": dict(prox=ag.prox.group_lasso(0.3)),
            "nuclear": dict(prox=ag.prox.nuclear(0.25)),
            "equality": dict(equality=(E, np.ones(2))),
            "projection": dict(prox=ag.prox.projection(jnp.maximum, 0.0)),
        }[kind]
        args = A * (seed % 3 > 0), rng.normal(size=8), -ray, 10.0 * (seed >= 24)
        assert ag.minimize(fun, np.eye(3), args, **options).status == ag.Status.NO_MINIMISER, seed
