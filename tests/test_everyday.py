"""Models that people fit: singular, separated, or on raw scales."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special

import accgraal_jax as ag
from examples.benchmarks import composite, everyday, objectives, reference
from examples.benchmarks.objectives import least_squares


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def logistic(w, X, y):
    return jnp.mean(jnp.logaddexp(0, X @ w) - y * (X @ w))


def poisson(w, X, y):
    return objectives.poisson(w, X, y, 1.0)


@pytest.mark.parametrize("first", [0, 1])
def test_a_slice_of_the_generator(first):
    models = [everyday.draw(seed, (20,)) for seed in range(first, 40, 2)]
    outcomes = [(reference.judge(m, m.solve())[0], m.description) for m in models]
    assert [o for o in outcomes if o[0] not in ("right", "unresolvable")] == []
    assert sum(outcome == "right" for outcome, _ in outcomes) >= 19


@pytest.mark.parametrize("seed", [499, 611, 2342, 300071, 330117, 330826, 340441])
def test_separation_is_seen_though_the_run_has_gone_far_down_the_tail(seed):
    assert everyday.draw(seed).solve().status == ag.Status.NO_MINIMISER


@pytest.mark.parametrize(
    ("family", "n", "dtype", "seeds"),
    [
        (everyday._softmax, 20, np.float32, [*range(70), 378, 387, 883, 1110, 1455, 1521, 1612]),
        (everyday._softmax, 60, np.float64, range(30, 75)),
        (everyday._glm, 20, np.float32, [58]),  # beside a flat direction that x barely moved along
    ],
)
def test_one_separated_class_or_level(family, n, dtype, seeds):
    for seed in seeds:
        name, fun, shape, args = family(np.random.default_rng([seed, n]), n, separated=True)
        args = tuple(a if isinstance(a, np.integer) else np.asarray(a, dtype) for a in args)
        model = everyday.Model(name, fun, np.zeros(shape, dtype), args, None, None, True)
        assert model.solve().status == ag.Status.NO_MINIMISER, seed


def test_a_separated_count_beside_flat_directions(float32):
    for seed in [9, 122, 726, 832, 942, 1446]:
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(3, 5)), 1.0 * rng.poisson(8, 3)
        X[:, -1], y[0] = [1, 0, 0], 0
        args = X, y, np.int32(list(everyday.LOSSES).index("poisson")), 0.0
        assert ag.minimize(everyday.glm, np.zeros(5), args).status == ag.Status.NO_MINIMISER


def separated_level(seed, ridge):
    """A logistic fit in which only the ridge holds one entry, and its error by SciPy."""
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(200), rng.normal(size=(200, 2)), np.arange(200) < 12]
    y = 1.0 * ((X[:, 1] + rng.logistic(size=200) > 0) | (X[:, 3] == 1))
    sol = ag.minimize(lambda w: logistic(w, X, y) + ridge * w @ w, np.zeros(4))
    slope = lambda w: X.T @ (scipy.special.expit(X @ w) - y) / 200 + 2 * ridge * w
    root = scipy.optimize.root(slope, np.asarray(sol.x, float), tol=1e-10)
    assert abs(root.fun).max() < 1e-12
    return sol, abs(sol.x - root.x).max() / abs(root.x).max()


def test_rounding_in_an_entry_of_faint_curvature_counts_as_error(float32):
    for seed in [2, 3, 8, 11, 13, 14]:
        assert separated_level(seed, 1e-6)[0].success
        sol, error = separated_level(seed, 1e-9)
        assert sol.status in (ag.Status.SUCCESS, ag.Status.STALLED)
        assert error < (3e-3 if sol.success else 10 * sol.error)

    fits = [separated_level(seed, ridge) for ridge in (1e-9, 3e-10) for seed in range(100)]
    assert sum(bool(sol.success and error > 3e-3) for sol, error in fits) <= 2


def test_transport_to_a_point_that_is_barely_coupled_is_solved_or_its_error_is_admitted():
    model = everyday.draw(350456)
    sol = model.solve()
    error = reference.judge(model, sol)[1]
    assert sol.status in (ag.Status.SUCCESS, ag.Status.STALLED)
    assert error < (3e-3 if sol.success else min(0.02, 10 * sol.error))


def test_a_flat_direction_through_an_entry_that_only_rounding_holds_at_zero(rng, both_dtypes):
    X = rng.normal(size=(100, 4))
    y = X @ [2, 1, 0, 0] + rng.normal(size=100)
    lasso = lambda X, x0: ag.minimize(least_squares, x0, (X, y), prox=ag.prox.l1(0.3))
    single = lasso(X, np.zeros(4))
    doubled = lasso(np.c_[X, X[:, 0]], np.r_[single.x, 0])
    assert single.success and single.unique and doubled.success and not doubled.unique
    exact = ag.minimize(least_squares, np.ones(4), (X, X @ [2, 1, 0, 0]), bounds=(0, None))
    assert exact.success and exact.unique


def test_an_elastic_net_softmax_whose_ridge_is_lost_in_rounding():
    model = everyday.draw(360316)
    assert reference.judge(model, model.solve())[0] in ("right", "unresolvable")


def test_the_reference_can_tell_a_wrong_answer():
    models = (everyday.draw(seed, (20,)) for seed in range(1, 999, 2))
    model = next(m for m in models if "squares, plain" in m.description and m.l1 is None)
    sol = model.solve()
    assert reference.judge(model, sol.replace(x=1.001 * sol.x))[0] == "false"


def test_dummies_with_an_intercept(rng, both_dtypes):
    X = np.hstack([np.ones((2000, 1)), *(np.eye(k)[rng.integers(k, size=2000)] for k in (5, 7, 3))])
    y = X @ rng.normal(size=16) + rng.normal(size=2000)
    sol = ag.minimize(least_squares, np.zeros(16), (X, y))
    assert sol.success and not sol.unique and "not unique" in sol.message
    assert sol.num_evals < 20 and abs(sol.x).max() < 10
    np.testing.assert_allclose(X @ sol.x, X @ np.linalg.lstsq(X, y)[0], atol=2e-3)


def test_transport_does_not_drift(rng, float32):
    for entropy in [0.02, 0.1, 1.0] * 10:
        weights, (p, q) = np.full(300, 1 / 300), rng.random((2, 300, 2))
        cost = ((p[:, None] - q) ** 2).sum(-1)
        sol = ag.minimize(objectives.transport, np.zeros(300), (cost, weights, weights, entropy))
        assert sol.success and not sol.unique
        assert abs(sol.x).max() < 10 and abs(sol.grad).max() < 1e-3 / 300


def test_flat_directions_cost_no_long_search(rng, float32):
    X = rng.normal(size=(3000, 60))
    labels = np.argmax(X @ rng.normal(size=(60, 5)) / 8 + rng.gumbel(size=(3000, 5)), axis=1)
    sol = ag.minimize(objectives.softmax, np.zeros((60, 5)), (X, np.eye(5)[labels], 0.0))
    assert sol.success and sol.num_evals + sol.num_hvps < 500


def test_a_level_that_fixes_the_label_has_no_minimiser_until_it_is_penalised(rng, both_dtypes):
    fun = lambda w, X, y, ridge: logistic(w, X, y) + ridge * w @ w
    for _ in range(8):
        X = np.c_[np.ones(200), rng.normal(size=(200, 2)), np.arange(200) < 12]
        y = 1.0 * ((X[:, 1] + rng.logistic(size=200) > 0) | (X[:, 3] == 1))
        assert ag.minimize(fun, np.zeros(4), (X, y, 0.0)).status == ag.Status.NO_MINIMISER
        assert ag.minimize(fun, np.zeros(4), (X, y, 1e-5)).success
        assert ag.minimize(fun, np.zeros(4), (X, y, 1e-8)).status != ag.Status.NO_MINIMISER


@pytest.mark.parametrize(
    ("options", "separates"),
    [
        (dict(bounds=(0, None)), True),
        (dict(bounds=(None, 5)), False),
        (dict(prox=ag.prox.l1([0.01, 0.01, 0])), True),
        (dict(prox=ag.prox.l1(0.001)), False),
        (dict(prox=ag.prox.group_lasso([0.01, 0.01, 0], [0, 0, 1])), True),
        (dict(prox=optax.projections.projection_non_negative), True),
        (dict(prox=ag.prox.projection(optax.projections.projection_l2_ball, 5.0)), False),
    ],
)
def test_separation_under_a_penalty(rng, options, separates):
    X = np.c_[rng.normal(size=(200, 2)), np.arange(200) < 12]
    y = 1.0 * ((X[:, 1] + rng.logistic(size=200) > 0) | (X[:, 2] == 1))
    sol = ag.minimize(logistic, np.zeros(3), (X, y), **options)
    assert sol.status == (ag.Status.NO_MINIMISER if separates else ag.Status.SUCCESS)


def test_a_raw_year_column_is_solved_or_its_error_is_admitted(rng, float32):
    solved = 0
    for _ in range(60):
        X = np.c_[np.ones(1000), rng.integers(2020, 2025, 1000), rng.normal(size=(1000, 8))]
        y = (1 + X[:, 2:] @ rng.normal(size=8) + rng.standard_t(3, 1000)).astype("f4")
        sol = ag.minimize(least_squares, np.zeros(10), (X, y))
        exact = np.linalg.lstsq(X.astype("f4").astype(float), y.astype(float))[0]
        error = abs(sol.x - exact).max() / abs(exact).max()
        assert sol.status in (ag.Status.SUCCESS, ag.Status.STALLED)
        assert error < (3e-3 if sol.success else min(0.2, 30 * sol.error))
        solved += sol.success
    assert solved >= 52


def test_a_logistic_fit_on_raw_years_whose_rounding_exceeds_tol():
    model = everyday.draw(330710)
    assert reference.judge(model, model.solve())[0] == "right"


def test_a_raw_year_column_whose_newton_step_leaves_the_box(rng):
    X = np.c_[np.ones(500), rng.integers(2010, 2025, 500), rng.normal(size=(500, 3))]
    y = 0.5 - 0.01 * (X[:, 1] - 2017) + 0.1 * rng.normal(size=500)
    sol = ag.minimize(least_squares, np.zeros(5), (X, y), bounds=(0, 1), metric="limited_memory")
    assert sol.success and sol.num_steps < 200
    np.testing.assert_allclose(sol.x, scipy.optimize.lsq_linear(X, y, (0, 1), "bvls").x, atol=1e-6)


def test_an_elastic_net_on_a_rare_level(rng):
    X = np.c_[np.eye(3)[1 * (rng.uniform(size=1200) > 0.01)], np.ones(1200)]
    y = 1.0 * (rng.uniform(size=1200) < 0.5)
    strength = 1e-6 * abs(X.T @ (y - y.mean())).max() / 1200 * np.array([1, 1, 1, 0])
    logits = [np.log(y[level].mean() / (1 - y[level].mean())) for level in X.T[:2] == 1]
    half = (logits[1] - logits[0]) / 2
    sol = ag.minimize(logistic, np.zeros(4), (X, y), prox=ag.prox.elastic_net(strength, strength))
    assert sol.success
    np.testing.assert_allclose(sol.x, [-half, half, 0, np.mean(logits)], atol=2e-6)


def test_a_hessian_that_underflows_gives_no_false_success(rng, float32):
    X, y = rng.random((30, 20)) * 4e-21, rng.random(30) * 1e-8
    sol = ag.minimize(least_squares, np.zeros(20), (X, y), bounds=(0, None))
    least = ag.minimize(least_squares, np.zeros(20), (X * 1e20, y), bounds=(0, None))
    assert least.success and sol.status != ag.Status.NO_MINIMISER
    assert sol.value <= 1.001 * least.value or not sol.success


def test_huber_on_large_targets_has_a_minimiser(rng, float32):
    X = rng.normal(size=(1000, 300))
    y = 1e5 * (X @ rng.normal(size=300) + rng.normal(size=1000))
    sol = ag.minimize(objectives.huber, np.zeros(300), (X, y, 1.0), max_steps=2000)
    assert sol.status != ag.Status.NO_MINIMISER and sol.value < 7e4


def test_a_wide_poisson_lasso_with_huge_counts(rng):
    X = rng.normal(size=(100, 600))
    y = 1.0 * rng.poisson(np.exp(X[:, [0, 1, 4]] @ [4, 3, -2.0]))
    sol = ag.minimize(poisson, np.zeros(600), (X, y), prox=ag.prox.l1(1.0))
    assert sol.success and np.count_nonzero(sol.x) == 21
    np.testing.assert_allclose(sol.grad[sol.x != 0], -np.sign(sol.x[sol.x != 0]), atol=0.01)
    assert abs(sol.grad[sol.x == 0]).max() <= 1


def test_a_nuclear_norm_as_a_custom_prox():
    problem = list(composite.composites())[-1]
    sol = ag.minimize(problem.fun, problem.x0, **problem.options)
    assert sol.success and sol.unique
    np.testing.assert_allclose(problem.prox(sol.x - sol.grad, 1.0), sol.x, atol=1e-6)
