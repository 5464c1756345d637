"""Warm paths, against scikit-learn and cold solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import lasso_path

import accgraal_jax as ag
from examples.benchmarks import objectives, problems
from tests.common import regression


def work(sols):
    return int(jnp.sum(sols.num_evals + sols.num_hvps))


@pytest.mark.parametrize(("rows", "columns"), [(200, 10), (200, 30), (100, 400)])
@pytest.mark.parametrize("model", ["lasso", "logistic"])
def test_a_path_of_penalties_takes_half_the_work_of_a_sweep(model, rows, columns):
    X, y, *_ = problems.wide_lasso(rows, columns, 10).args
    fun, args = objectives.least_squares, (X, y)
    if model == "logistic":
        fun, args = objectives.logistic, (X, np.sign(y), 0.0)
    x0 = np.zeros(columns)
    strengths = abs(jax.grad(fun)(x0, *args)).max() * np.geomspace(1, 0.01, 100)
    options = dict(in_axes=None, prox=ag.prox.l1(strengths), prox_axes=0)
    warm, cold = (solve(fun, x0, args, **options) for solve in (ag.path, ag.sweep))
    assert warm.success.all() and work(warm) <= work(cold) / 2
    expected = cold.x
    if model == "lasso":
        expected = lasso_path(X, y, alphas=np.asarray(strengths), tol=1e-12, max_iter=10**5)[1].T
    np.testing.assert_allclose(warm.x, expected, atol=2e-5)


def test_cross_validation_and_its_gradient():
    X, y = regression(60, 4)
    folds, penalties = np.arange(60) % 3 == np.arange(3)[:, None], jnp.geomspace(10, 0.1, 5)

    def ridge(p, train, penalty):
        return jnp.sum(train * (X @ p["w"] - y) ** 2) + penalty * p["w"] @ p["w"]

    def by_path(train, penalties):
        return ag.path(ridge, {"w": [0] * 4}, (train, penalties), in_axes=(None, (None, 0))).x["w"]

    def closed_form(train, penalties):
        normal = X.T * train @ X + penalties[:, None, None] * np.eye(4)
        return jnp.linalg.inv(normal) @ (X.T * train @ y)

    def loss(penalties, solve):
        w = jax.vmap(solve, (0, None))(1.0 * ~folds, penalties)
        return jnp.sum(folds[:, None] * (w @ X.T - y) ** 2)

    found, expected = (
        jax.jit(jax.value_and_grad(loss), static_argnums=1)(penalties, solve)
        for solve in (by_path, closed_form)
    )
    np.testing.assert_allclose(np.r_[found], np.r_[expected], rtol=1e-5)


@pytest.mark.parametrize("options", [{}, dict(bounds=(None, 5), progress=True), dict(metric=None)])
def test_a_failed_lane_does_not_spoil_the_next(options, float32):
    centres = np.array([np.nan, 1, np.nan, 2, 3])
    sols = ag.path(lambda x, c: jnp.sum(jnp.cosh(x - c)), [0, 0], (centres,), **options)
    assert sols.success.tolist() == np.isfinite(centres).tolist()
    np.testing.assert_allclose(sols.x[sols.success, 0], [1, 2, 3], rtol=1e-3)


def test_a_path_into_separation_ends_with_no_minimiser():
    X = regression(200, 12)[0]
    X[:, 0] = np.arange(200) < 10
    signs = np.where((X[:, 0] == 1) | (np.arange(200) % 2 == 0), 1.0, -1.0)
    args = X, signs, np.r_[np.geomspace(1, 1e-6, 30), 0]
    sols = ag.path(objectives.logistic, np.zeros(12), args, in_axes=(None, (None, None, 0)))
    assert sols.success[:-1].all() and sols.status[-1] == ag.Status.NO_MINIMISER


def test_a_warm_start_by_x0_pays():
    problem = problems.fit("logistic", "breast_cancer", False)
    X, y, penalty = problem.args
    cold = ag.minimize(problem.fun, problem.x0, problem.args)
    near = ag.minimize(problem.fun, problem.x0, (X, y, 1.1 * penalty))
    warm = ag.minimize(problem.fun, near.x, problem.args)
    assert warm.success and work(warm) < 0.7 * work(cold)


@pytest.mark.parametrize("in_axes", [None, (None, 1), (None, (0, 0, 0))])
def test_bad_axes_are_named(in_axes):
    with pytest.raises(ValueError, match="axes"):
        ag.path(lambda x, c: (x - c) ** 2, 0.0, ([1, 2],), in_axes=in_axes)
