"""`scipy_method`, through SciPy's own entry point, and `info` in one's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import accgraal_jax as ag
from examples.benchmarks import jobs, problems
from tests.common import CENTRE, STIFFNESS, bowl, regression, train


def solve(fun, x0=(0, 0, 0, 0), **options):
    return scipy.optimize.minimize(fun, x0, method=ag.scipy_method, **options)


def valley(x, centre=CENTRE):
    assert type(x) is np.ndarray and x.dtype == np.float64
    return STIFFNESS @ np.cosh(x - centre), STIFFNESS * np.sinh(x - centre)


@pytest.mark.parametrize("jac", [True, lambda *a: valley(*a)[1], None, "2-point"])
def test_each_form_of_jac_in_float64_whatever_the_setting(jac, float32):
    calls = []
    fun = lambda *a: calls.append(1) or (valley(*a) if jac is True else valley(*a)[0])
    result = solve(fun, args=(CENTRE + 1,), jac=jac, tol=1e-8)
    assert isinstance(result, scipy.optimize.OptimizeResult) and "not checked" in result.message
    assert result.success and result.status == 0 and result.nfev >= len(calls) > result.nit - 2 > 5
    assert result.fun == valley(result.x, CENTRE + 1)[0] and not jax.config.jax_enable_x64
    np.testing.assert_allclose(result.x, CENTRE + 1, rtol=1e-7)


@pytest.mark.parametrize("bounds", [[(0, None)] * 6, scipy.optimize.Bounds(0, np.inf)])
def test_both_forms_of_bounds_are_never_left(bounds):
    X, y = regression(30, 6)

    def fun(w):
        assert w.min() >= 0
        return np.sum((X @ w - y) ** 2)

    for jac in (None, lambda w: 2 * X.T @ (X @ w - y)):
        result = solve(fun, -np.ones(6), jac=jac, bounds=bounds)
        assert result.success
        np.testing.assert_allclose(result.x, scipy.optimize.nnls(X, y)[0], atol=1e-5)


def test_callbacks_and_limits():
    seen = []
    result = solve(valley, jac=True, callback=seen.append, options={"maxiter": 3})
    assert (result.success, result.status, result.nit, len(seen)) == (False, 2, 3, 3)
    np.testing.assert_array_equal(seen[-1], result.x)

    def stop(intermediate_result):
        if intermediate_result.fun < 50:
            raise StopIteration

    result = solve(valley, jac=True, callback=stop)
    assert result.status == 99 and 44 < result.fun < 50
    result = solve(valley, jac=True, options={"gtol": 0.1})
    assert result.success and "gtol" in result.message and 1e-6 < np.linalg.norm(result.jac) <= 0.1
    with pytest.warns(scipy.optimize.OptimizeWarning, match="maxcor"):
        solve(valley, jac=True, options={"maxcor": 3})


@pytest.mark.parametrize(
    ("fun", "status"),
    [
        (lambda x: (x @ x, 2 * x), ag.Status.SUCCESS),
        (lambda x: (np.sum((x - 1) ** 2), 2 * (x - 1)), ag.Status.SUCCESS),
        (lambda x: (np.nan, x), ag.Status.BAD_START),
        (lambda x: (x.sum(), np.ones(4)), ag.Status.NO_MINIMISER),
    ],
)
def test_statuses(fun, status):
    assert solve(fun, np.ones(4), jac=True).status == status


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(bounds=[(0, 1)] * 3), "each of 4 unknowns"),
        (dict(bounds=[(1, 0)] * 4), "above its upper"),
        (dict(constraints={"type": "eq", "fun": sum}), "no constraints"),
        (dict(jac=False), "jac=True"),
        (dict(tol=-1), "tol"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        solve(valley, **{"jac": True} | options)


@pytest.mark.parametrize(
    ("model", "table"), [("logistic", "breast_cancer"), ("poisson", "randhie")]
)
def test_raw_features_take_half_the_calls_of_lbfgsb(model, table):
    calls, error, peer_calls = jobs.host_calls(problems.fit(model, table, False))
    assert error < 1e-5 and calls <= peer_calls / 2


@pytest.mark.parametrize(
    "options", [{}, dict(metric="dense"), dict(variant="paper"), dict(bounds=(None, 2.0))]
)
def test_info_stops_a_loop_near_the_answer_at_any_scale(options):
    answer = np.minimum(CENTRE, 2 if "bounds" in options else np.inf)
    opt = optax.chain(optax.identity(), ag.accgraal(**options))
    assert ag.info(opt.init(jnp.zeros(4)))[1:] == (np.inf, 0, np.inf)
    record = lambda _, state: (ag.info(state), ag.best_params(state))

    @jax.jit
    def run(scale):
        return train(opt, lambda x: scale * bowl(x), jnp.zeros(4), 2000, record=record)[2]

    stops = []
    for scale in (1.0, 2.0**-30):
        infos, points = run(scale)
        stop = np.argmax(infos.error < 1e-4)
        assert infos.num_steps[stop] == stop + 1 and infos.step_size[stop] > 0
        assert abs(points[stop] - answer).sum() < 1e-4 * abs(answer).sum()
        if "bounds" not in options:
            norm = jnp.linalg.norm(scale * jax.grad(bowl)(points[stop]))
            assert np.isclose(infos.grad_norm[stop], norm, atol=0)
        stops.append(stop)
    assert stops[0] == stops[1]


def test_info_joins_the_parts_of_a_partition_and_needs_one():
    opt = optax.partition({0: ag.accgraal(), 1: ag.accgraal(), 2: ag.accgraal()}, (0, 1))
    params = jnp.zeros(2), jnp.zeros(())
    state = opt.update((jnp.array([3.0, 4]), jnp.array(12.0)), opt.init(params), params)[1]
    assert ag.info(state).grad_norm == pytest.approx(13) and ag.info(state).num_steps == 1
    with pytest.raises(ValueError, match="info needs"):
        ag.info(optax.adam(1.0).init(params))
