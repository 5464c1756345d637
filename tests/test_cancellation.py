"""An unknown that f ignores only because terms cancel, against the same fit without it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from accgraal_jax._src.newton import cancellation
from examples.benchmarks.everyday import cox
from tests.common import problem_of

ROWS = 240


def conditional_logit(w, X, chosen):
    scores = (X @ w).reshape(-1, 3)
    return jnp.sum(jax.nn.logsumexp(scores, axis=1)) - chosen @ (X @ w)


def ranking(w, X, pairs):
    scores = X @ w
    return jnp.mean(jax.nn.softplus(scores[pairs[:, 1]] - scores[pairs[:, 0]]))


def variance(w, X, y):
    return jnp.var(X @ w - y)


def draw(fun, seed):
    """The first column is constant, or so among each chooser's alternatives."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROWS, 6))
    noisy = X[:, 1:] @ rng.normal(size=5) / 2 + rng.gumbel(size=ROWS)
    X[:, 0] = rng.choice([0.01, 1, 2020])
    if fun is cox:
        return X[np.argsort(noisy)], 1.0 * (rng.random(ROWS) < 0.7)
    if fun is conditional_logit:
        X[:, 0] *= np.repeat(rng.lognormal(size=ROWS // 3), 3)
        return X, np.eye(3)[noisy.reshape(-1, 3).argmax(1)].ravel()
    if fun is ranking:
        pairs = rng.integers(ROWS, size=(2 * ROWS, 2))
        return X, np.take_along_axis(pairs, np.argsort(-noisy[pairs]), axis=1)
    return X, noisy


def without_first(fun, X, y):
    with jax.enable_x64(True):
        sol = ag.minimize(fun, np.zeros(5), (X[:, 1:], y))
    assert sol.success and sol.unique
    return np.asarray(sol.x)


def assert_matches(sol, reference, X):
    assert sol.success and not sol.unique
    tol = 3e-4 if sol.x.dtype == np.float32 else 1e-6
    assert abs(np.asarray(sol.x[1:]) - reference).max() < 3 * tol * abs(reference).max()
    assert abs(sol.x[0] * X[0, 0]) < 10


@pytest.mark.parametrize(
    ("fun", "is_double", "options"),
    [
        (cox, True, {}),
        (cox, False, {}),
        (cox, True, dict(metric="limited_memory")),
        (conditional_logit, False, {}),
        (ranking, True, dict(bounds=(-1e30, None))),
        (variance, False, {}),
    ],
)
def test_it_is_flat_and_does_not_drift(fun, is_double, options):
    for seed in range(30):
        X, y = draw(fun, seed)
        with jax.enable_x64(is_double):
            sol = ag.minimize(fun, np.zeros(6), (X, y), **options)
            again = ag.minimize(fun, sol.x, (X, y), **options)
            for fit in (sol, again):
                assert_matches(fit, without_first(fun, X, y), X)
                assert fit.num_evals + fit.num_hvps < 500


def test_it_has_no_standard_error_and_spoils_no_other():
    for seed in range(10):
        X, y = draw(cox, seed)
        x = without_first(cox, X, y)
        errors = ag.standard_errors(cox, np.r_[0, x], (X, y))
        expected = np.diag(np.linalg.inv(jax.hessian(cox)(x, X[:, 1:], y))) ** 0.5
        np.testing.assert_allclose(errors, np.r_[np.nan, expected], rtol=1e-8)


def test_it_hides_no_separation(float32):
    for seed in range(30):
        X, events = draw(cox, seed)
        X[:, -1] = np.arange(ROWS) % 20 == 7
        sol = ag.minimize(cox, np.zeros(6), (X, events * (1 - X[:, -1])))
        assert sol.status == ag.Status.NO_MINIMISER, seed


def test_a_raw_year_is_not_taken_for_one(float32):
    for seed in range(30):
        X, events = draw(cox, seed)
        X[:, 0] = np.random.default_rng(seed).integers(2015, 2025, ROWS)
        sol = ag.minimize(cox, np.zeros(6), (X, events))
        with jax.enable_x64(True):
            exact = np.asarray(ag.minimize(cox, np.zeros(6), (X - X.mean(0), events)).x)
        assert sol.unique and abs(np.asarray(sol.x) - exact).max() < 1e-3 * abs(exact).max()


@jax.jit
def seem_ignored(X, events):
    problem = problem_of(lambda w: cox(w, X, events), X.shape[1])
    return cancellation.evaluate(problem, problem.x0)[1].terms > 0


@pytest.mark.parametrize("span", [1, 3, 10])
def test_a_year_seems_ignored_only_if_it_is_constant(span, float32):
    rng = np.random.default_rng(span)
    for _ in range(200):
        X = np.c_[2024 - rng.integers(span, size=3000), rng.normal(size=(3000, 20))]
        order = np.argsort(X[:, 1:] @ rng.normal(size=20) / 2 + rng.gumbel(size=3000))
        ignored = seem_ignored(X[order], 1.0 * (rng.random(3000) < 0.7))
        assert ignored.tolist() == [span == 1] + 20 * [False]
