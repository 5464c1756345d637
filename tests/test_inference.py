"""Standard errors, against statsmodels and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm

import accgraal_jax as ag


def logistic(w, X, y):
    return jnp.sum(jnp.logaddexp(0, X @ w) - y * (X @ w))


def poisson(w, X, y):
    return jnp.sum(jnp.exp(X @ w) - y * (X @ w))


def gaussian(w, X, y, variance=1.0):
    return jnp.sum((X @ w - y) ** 2) / (2 * variance)


@pytest.mark.parametrize(
    ("table", "model", "fun"),
    [("fair", sm.Logit, logistic), ("randhie", sm.Poisson, poisson), ("longley", sm.OLS, gaussian)],
)
def test_raw_tables_match_statsmodels(table, model, fun):
    data = getattr(sm.datasets, table).load_pandas()
    X, y = sm.add_constant(data.exog), data.endog > 0 if model is sm.Logit else data.endog
    fit = model(y, X).fit(**({} if model is sm.OLS else {"disp": False}))
    args = (X, y, float(fit.scale))[: 3 if model is sm.OLS else 2]
    x = ag.minimize(fun, np.zeros(X.shape[1]), args).x
    np.testing.assert_allclose(ag.standard_errors(fun, x, args), fit.bse, rtol=1e-5)
    scaled = (ag.covariance(fun, fit.params, args) - fit.cov_params().values) / np.outer(
        *[fit.bse] * 2
    )
    assert abs(scaled).max() < 1e-5


@pytest.mark.parametrize(("dtype", "rtol"), [("float64", 1e-7), ("float32", 1e-3)])
def test_only_the_entries_that_a_flat_direction_touches_are_nan(dtype, rtol):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        numbers = (rng.normal(size=(3000, 4)) + rng.uniform(0, 3, 4)) * 10 ** rng.uniform(-3, 3, 4)
        levels = np.eye(30)[rng.choice(30, 3000, p=rng.dirichlet(np.full(30, 2)))]
        X = np.c_[numbers, 3 * numbers[:, 3], np.zeros(3000), np.ones(3000), levels]
        args = X.astype(dtype), rng.normal(size=3000).astype(dtype)
        errors = ag.standard_errors(gaussian, np.zeros(37, dtype), args)
        identified = np.c_[numbers, levels[:, levels.any(0)]]
        expected = np.linalg.norm(np.linalg.pinv(identified), axis=1)[:3]
        assert errors.dtype == dtype and np.isnan(errors[3:]).all()
        np.testing.assert_allclose(errors[:3], expected, rtol=rtol)


@pytest.mark.parametrize("levels", [1, 12])
def test_a_raw_year_has_its_standard_error_in_float32(levels, float32):
    rng = np.random.default_rng(levels)
    numbers = np.c_[rng.integers(2005, 2025, 2000), rng.lognormal(10, 1, 2000)].astype("f4")
    dummies = np.eye(levels)[rng.choice(levels, 2000, p=rng.dirichlet(np.full(levels, 3)))]
    X = np.c_[numbers, np.ones(2000), dummies]
    errors = ag.standard_errors(gaussian, np.zeros(levels + 3), (X, np.zeros(2000)))
    expected = np.linalg.norm(np.linalg.pinv(np.c_[numbers, dummies]), axis=1)[:2]
    np.testing.assert_allclose(errors, np.r_[expected, [np.nan] * (levels + 1)], rtol=1e-3)


def test_pytrees_under_jit_and_vmap_with_aux_and_sparse_data():
    def fun(p, X, y):
        return gaussian(p["w"], X, y - p["b"]), "aux"

    X, x = np.random.default_rng(0).normal(size=(3, 50, 2)), {"w": [0, 0], "b": 0}
    errors = jax.jit(jax.vmap(lambda X: ag.standard_errors(fun, x, (X, 0.0), has_aux=True)))(X)
    design = np.concatenate([np.ones((3, 50, 1)), X], axis=2)
    expected = np.linalg.inv(design.mT @ design)
    found = np.c_[errors["b"], errors["w"]]
    np.testing.assert_allclose(found**2, np.diagonal(expected, axis1=1, axis2=2))
    found = ag.covariance(fun, x, (scipy.sparse.csr_array(X[0]), 0.0), has_aux=True)
    np.testing.assert_allclose(found, expected[0])


def test_a_saddle_or_missing_data_gives_nan():
    fun = lambda x, signs: signs @ x**2 / 2
    np.testing.assert_allclose(ag.standard_errors(fun, [0, 0], ([4.0, -1],)), [0.5, np.nan])
    assert np.isnan(ag.covariance(fun, [1, 1], ([4, np.nan],))).all()


def test_too_many_unknowns_are_refused_before_the_objective_is_traced():
    with pytest.raises(ValueError, match="limited to 2,048 unknowns, got 100,000"):
        ag.covariance(pytest.fail, np.zeros(100_000))
