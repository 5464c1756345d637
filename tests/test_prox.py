"""Bounds and penalties against scikit-learn, SciPy and optimality conditions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn import linear_model

import accgraal_jax as ag
from accgraal_jax._src.newton import linearisation
from examples.benchmarks import objectives
from examples.benchmarks.problems import table
from tests.common import CENTRE, STIFFNESS, bowl, regression


def linear_fit(p, X, y):
    return objectives.least_squares(p["w"], X, y - p["b"])


def assert_same_fit(found, expected, rtol):
    np.testing.assert_array_equal(found == 0, expected == 0)
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=rtol * abs(expected).max())


@pytest.mark.parametrize(("x64", "rtol"), [(True, 1e-6), (False, 2e-3)])
def test_an_elastic_net_path_on_raw_features(x64, rtol):
    X, y = table("diabetes")
    X, alphas, shares = X[:, :-1], np.array([0.1, 3, 30, 3, 1e4]), np.array([1, 1, 1, 0.5, 1])

    def solve(alpha, share):
        prox = ag.prox.elastic_net(
            {"w": alpha * share, "b": 0}, {"w": alpha * (1 - share), "b": None}
        )
        return ag.minimize(linear_fit, {"w": np.zeros(10), "b": 0}, (X, y), prox=prox)

    with jax.enable_x64(x64):
        sols = jax.vmap(solve)(alphas, shares)
    assert np.all(sols.success)
    for w, alpha, share in zip(np.asarray(sols.x["w"]), alphas, shares):
        model = linear_model.ElasticNet(alpha, l1_ratio=share, tol=1e-14, max_iter=10**6)
        assert_same_fit(w, model.fit(X, y).coef_, rtol)


@pytest.mark.parametrize("metric", ["auto", None])
def test_a_lasso_with_more_features_than_rows(metric):
    X, y = regression(50, 300)
    sol = ag.minimize(
        objectives.least_squares, np.zeros(300), (X, y), prox=ag.prox.l1(1.0), metric=metric
    )
    expected = (
        linear_model.Lasso(1.0, fit_intercept=False, tol=1e-14, max_iter=10**6).fit(X, y).coef_
    )
    assert sol.success
    assert_same_fit(sol.x, expected, 1e-5)
    assert sol.value == pytest.approx(
        objectives.least_squares(expected, X, y) + abs(expected).sum()
    )


def test_l1_logistic_regression():
    X, y = table("breast_cancer", standardised=True)
    sol = ag.minimize(objectives.logistic, np.zeros(31), (X, 2 * y - 1, 0.0), prox=ag.prox.l1(0.01))
    model = linear_model.LogisticRegression(
        alpha=0.01 * len(y), l1_ratio=1, fit_intercept=False, tol=1e-10, max_iter=1000
    )
    assert sol.success
    assert_same_fit(sol.x, model.fit(X, y).coef_[0], 1e-5)


def test_bounds_match_nnls_and_lbfgsb():
    X, y = table("diabetes")
    solve = functools.partial(ag.minimize, objectives.least_squares, -np.ones(11), (X, y))
    assert_same_fit(solve(bounds=(0.0, np.inf)).x, scipy.optimize.nnls(X, y)[0], 1e-7)
    sol = solve(bounds=(-0.3, 2.0))
    oracle = jax.jit(jax.value_and_grad(objectives.least_squares))
    other = scipy.optimize.minimize(
        oracle,
        np.zeros(11),
        (X, y),
        "L-BFGS-B",
        True,
        bounds=[(-0.3, 2)] * 11,
        options=dict(ftol=0, gtol=1e-9),
    ).x
    np.testing.assert_allclose(sol.x, other, atol=1e-5)
    np.testing.assert_array_equal(np.isin(sol.x, [-0.3, 2]), np.isin(other, [-0.3, 2]))


@pytest.mark.parametrize("metric", ["auto", "limited_memory", None])
def test_f_is_never_evaluated_outside_the_bounds(metric):
    seen = []

    def fun(x):
        jax.debug.callback(seen.append, x)
        return bowl(x)

    lower = np.array([0.1, -0.7, 0.1, -np.inf])
    sol = ag.minimize(
        fun,
        np.full(4, 9.0),
        bounds=([0.1, -0.7, 0.1, None], 2.3),
        prox=ag.prox.l1(16),
        metric=metric,
    )
    jax.effects_barrier()
    assert np.all((np.array(seen) >= lower) & (np.array(seen) <= 2.3))
    shrunk = np.sign(CENTRE) * np.maximum(abs(CENTRE) - 16 / STIFFNESS, 0)
    assert_same_fit(sol.x, np.clip(shrunk, lower, 2.3), 1e-5)
    assert sol.success and sol.x[0] == 0.1


def test_group_lasso_on_mixed_scales_meets_its_optimality_conditions():
    X, y = regression(80, 9)
    groups = np.repeat([7, -1, 3], 3)
    X = X * np.repeat([100, 1, 0.01], 3)
    prox = ag.prox.group_lasso({"w": 0.3, "b": 0.0}, {"w": groups, "b": None})
    sol = ag.minimize(linear_fit, {"w": np.zeros(9), "b": 0.0}, (X, y), prox=prox)
    w, grad = sol.x["w"].reshape(3, 3), sol.grad["w"].reshape(3, 3)
    assert sol.success and np.all(w[2] == 0) and np.linalg.norm(grad[2]) < 0.3
    np.testing.assert_allclose(
        grad[:2], -0.3 * w[:2] / np.linalg.norm(w[:2], axis=1, keepdims=True), atol=1e-3
    )


def raw_fit(seed, digits):
    """Least squares on features whose scales run over so many digits each way."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(100, 10)) + rng.normal(size=(100, 1)) / 2
    return Z, 10 ** rng.uniform(-digits, digits, 10), Z @ rng.normal(size=10) + rng.normal(size=100)


def solve_raw(Z, scales, y, prox, expected):
    """The solution, and its error in the standardised coefficients."""
    sol = ag.minimize(objectives.least_squares, np.zeros(10), (Z * scales, y), prox=prox)
    return sol, abs(scales * np.asarray(sol.x) - expected).max()


def test_group_lasso_undoes_raw_scales_within_a_group(float32):
    for seed in range(30):
        Z, scales, y = raw_fit(seed, 1 + seed % 5)
        ridge = scales.min() ** 2  # the same answer, if the strength is this times its norm
        expected = np.linalg.solve(Z.T @ Z / 100 + np.diag(ridge / scales**2), Z.T @ y / 100)
        prox = ag.prox.group_lasso(float(ridge * np.linalg.norm(expected / scales)))
        sol, error = solve_raw(Z, scales, y, prox, expected)
        assert sol.success and sol.unique and error < 1e-3, seed


def test_a_projection_undoes_the_raw_scales_of_entries_that_it_leaves_free(both_dtypes):
    for seed in range(40):
        Z, scales, y = raw_fit(seed, 1 + seed % 4)
        expected = scipy.optimize.nnls(Z, y)[0]
        sol, error = solve_raw(Z, scales, y, optax.projections.projection_non_negative, expected)
        assert sol.success and sol.unique and error < 1e-3, seed


def test_a_custom_prox_fails_where_raw_scales_hide_its_pull(float32):
    soft = lambda v, step, weight: jnp.sign(v) * jnp.maximum(abs(v) - step * weight, 0)
    penalty, solved = lambda x, weight: weight @ abs(x), []
    for seed in range(40):
        Z, scales, y = raw_fit(seed, 1 + seed % 4)
        expected = linear_model.Lasso(0.1, fit_intercept=False, tol=1e-10).fit(Z, y).coef_
        sol, error = solve_raw(Z, scales, y, ag.prox.custom(soft, penalty, scales / 10), expected)
        assert sol.success or seed % 4, seed
        assert not sol.success or error < 3e-3, seed
        solved.append(bool(sol.success))
    assert not all(solved)


def test_faint_pulls_at_a_kink_do_not_discredit_a_projections_derivative(both_dtypes):
    project, v = optax.projections.projection_non_negative, jnp.array([1.0] + [1e-12] * 9)
    assert linearisation.is_right(project, v, project(v))
    assert not linearisation.is_right(lambda v: jax.lax.stop_gradient(project(v)), v, project(v))


@pytest.mark.parametrize(
    "project",
    [
        optax.projections.projection_simplex,
        functools.partial(optax.projections.projection_l2_ball, scale=0.5),
    ],
)
@pytest.mark.parametrize("x64", [True, False])
def test_optax_projections(project, x64):
    X, y = regression(30, 6)
    with jax.enable_x64(x64):
        sol = ag.minimize(objectives.least_squares, np.ones(6), (X, y), prox=project)
    step = lambda _, x: project(x - 0.2 * jax.grad(objectives.least_squares)(x, X, y))
    assert sol.success
    assert_same_fit(
        np.asarray(sol.x), jax.lax.fori_loop(0, 2000, step, jnp.ones(6)), 1e-5 if x64 else 2e-3
    )


def test_a_custom_prox():
    soft = lambda v, step, weight: jnp.sign(v) * jnp.maximum(abs(v) - step * weight, 0)
    prox = ag.prox.custom(soft, lambda x, weight: weight * jnp.sum(abs(x)), 2.0)
    sol = ag.minimize(bowl, np.zeros(4), prox=prox)
    assert sol.success
    assert_same_fit(sol.x, soft(CENTRE, 1 / STIFFNESS, 2), 1e-5)


@pytest.mark.parametrize("bounds", [[(0, 1), (2, 5)], ((0, 1), (2, 5)), [[0, 1], [2, 5]]])
def test_bounds_that_could_be_scipys_are_refused_with_both_spellings(bounds):
    both = r"bounds=\(\[0, 1\], \[2, 5\]\).*bounds=\(\[0, 2\], \[1, 5\]\)"
    with pytest.raises(ValueError, match=both):
        ag.minimize(jnp.sum, [0, 3], bounds=bounds)
    with pytest.raises(ValueError, match=both):
        ag.sweep(jnp.sum, np.zeros((3, 2)), in_axes=(0, None), bounds=bounds)
    with pytest.raises(ValueError, match=both):
        ag.accgraal(bounds=bounds).init(jnp.zeros(2))


def test_crossed_bounds_are_a_status_when_traced():
    sols = jax.vmap(lambda lower: ag.minimize(bowl, np.zeros(4), bounds=(lower, 1)))(
        np.array([0.0, 2])
    )
    assert sols.status.tolist() == [ag.Status.SUCCESS, ag.Status.BAD_BOUNDS]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(bounds=(1, 0)), "lower bound of x0 is above"),
        (dict(bounds=[(0, 1)] * 4), r"pair \(lower, upper\)"),
        (dict(bounds=(np.zeros(3), None)), "does not fit x0"),
        (dict(bounds=({"w": 0}, None)), "pytree prefix"),
        (dict(prox=ag.prox.l1(-1)), "zero or more"),
        (dict(prox=lambda v, step: v), "ag.prox.custom"),
        (dict(prox=ag.prox.group_lasso(1.0), bounds=(0, 1)), "combine only"),
        (dict(prox=ag.prox.group_lasso(1.0), metric="dense"), "separable"),
        (dict(prox=ag.prox.l1(), variant="paper"), "takes no metric, bounds, prox"),
    ],
)
def test_bad_penalties_name_the_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ag.minimize(bowl, np.zeros(4), **options)
