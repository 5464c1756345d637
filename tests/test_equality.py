"""Equality constraints, against SciPy's SLSQP and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.sparse

import accgraal_jax as ag
from accgraal_jax._src.method.penalty import Separable
from accgraal_jax._src.proxes.affine import constrained
from examples.benchmarks import jobs, objectives
from tests.common import regression


def distance(x, target):
    return jnp.sum((x - target) ** 2) / 2


@pytest.mark.parametrize("build", [jobs.portfolio, jobs.maximum_entropy])
@pytest.mark.parametrize(("dtype", "tol"), [("float64", 1e-5), ("float32", 2e-3)])
def test_answers_match_slsqp(build, dtype, tol):
    job = build(50)
    expected = job.by_slsqp()(1e-16)
    with jax.enable_x64(dtype == "float64"):
        sol = job.solve(job.args)
    assert sol.success and sol.unique
    np.testing.assert_allclose(sol.x, expected, atol=tol * expected.max())
    np.testing.assert_allclose(job.A @ np.asarray(sol.x), job.b, rtol=tol / 100)


def test_a_corner_of_the_simplex(both_dtypes):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X, corner = rng.normal(size=(100, 10)) * 10 ** rng.uniform(-0.3, 0.3, 10), np.eye(10)[0]
        y = X @ corner + X @ np.linalg.solve(X.T @ X, 100 * corner)  # the gradient is -corner
        sol = ag.minimize(
            objectives.least_squares, 0 * corner, (X, y), bounds=(0, 1e3), equality=([1] * 10, 1)
        )
        assert sol.success and sol.unique, seed
        np.testing.assert_allclose(sol.x, corner, atol=1e-6)


def test_raw_scales_within_bounds(float32):
    solved = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(size=(100, 40)) * 10 ** rng.uniform(-2, 2, 40), rng.normal(size=100)
        A = np.r_[np.ones((1, 40)), rng.normal(size=(19, 40))]
        b = A @ rng.dirichlet(np.ones(40))
        sol = ag.minimize(
            objectives.least_squares, np.zeros(40), (X, y), bounds=(0, None), equality=(A, b)
        )
        np.testing.assert_allclose(A @ np.asarray(sol.x), b, atol=1e-4)
        if sol.success:
            solved += 1
            expected = scipy.optimize.nnls(np.r_[X, 1e8 * A], np.r_[y, 1e8 * b], maxiter=9999)[0]
            np.testing.assert_allclose(sol.x, expected, atol=3e-3 * expected.max())
    assert solved >= 26


def test_entropy_may_have_its_bound_at_zero():
    faces, rate = np.arange(40.0), 0.3
    expected = np.exp(-rate * faces) / np.exp(-rate * faces).sum()
    equality = [np.ones(40), faces], [1, faces @ expected]
    sol = ag.minimize(lambda p: p @ jnp.log(p), [1 / 40] * 40, bounds=(0, None), equality=equality)
    assert sol.success
    np.testing.assert_allclose(sol.x, expected, rtol=1e-4)


def test_raw_scales_and_redundant_rows_do_no_harm():
    for seed in range(10):
        rng, (X, y) = np.random.default_rng(seed), regression(100, 12, seed)
        A, b, units = rng.normal(size=(3, 12)), rng.normal(size=3), 10 ** rng.uniform(-3, 3, 12)
        kkt = np.block([[X.T @ X, A.T], [A, np.zeros((3, 3))]])
        expected = np.linalg.solve(kkt, np.r_[X.T @ y, b])[:12]
        mix = np.r_[np.eye(3), rng.normal(size=(2, 3)), np.zeros((1, 3))]
        mix *= 10 ** rng.uniform(-8, 8, (6, 1))
        equality = mix @ A * units, mix @ b
        sol = ag.minimize(objectives.least_squares, np.zeros(12), (X * units, y), equality=equality)
        assert sol.success
        np.testing.assert_allclose(sol.x * units, expected, atol=1e-5)


def test_the_prox_meets_the_optimality_conditions():
    @jax.jit
    def prox(l1, A, b, v, steps):
        return constrained(Separable(l1, None, 0 * l1 - 1, 0 * l1 + 1), A, b).prox(v, steps)

    for seed in range(200):
        # An answer and its multipliers are drawn first, and v is made to fit them.
        rng = np.random.default_rng(seed)
        x = rng.choice([-1, 0, 1, *rng.uniform(-1, 1, 1 + seed % 3)], 30)
        A = rng.normal(size=(4, 30)) if seed % 2 else np.eye(4)[np.arange(30) % 4].T
        far, l1, steps = 10 ** rng.uniform(-2, 3), rng.random(30), 10 ** rng.uniform(-2, 2, 30)
        xi = l1 * np.where(x == 0, rng.uniform(-1, 1, 30), np.sign(x))
        xi += (abs(x) == 1) * x * far * rng.random(30)
        v = x + steps * (xi + far * rng.normal(size=4) @ A)
        np.testing.assert_allclose(prox(l1, A, A @ x, v, steps), x, atol=1e-8)


def test_with_an_elastic_net_on_a_pytree_in_a_sweep_and_a_path():
    target, strengths = np.array([3.0, 1, 0.1, -2]), np.array([1.5, 0.5, 0.0])
    fun = lambda p: distance(jnp.append(p["a"], p["b"]), target)

    def expected(l1):
        shrunk = lambda c: np.clip(
            np.sign(target - c) * np.maximum(abs(target - c) - l1, 0) / 2, -9, 1
        )
        return shrunk(scipy.optimize.brentq(lambda c: shrunk(c).sum() - 0.5, -9, 9))

    for solve in (ag.sweep, ag.path):
        sols = solve(
            fun,
            {"b": [0, 0, 0], "a": 0},
            bounds=(None, 1),
            prox=ag.prox.elastic_net(strengths, np.ones(3)),
            prox_axes=0,
            equality=([1, 1, 1, 1], np.full(3, 0.5)),
            equality_axes=(None, 0),
        )
        assert sols.success.all() and sols.x["b"][0, 1] == 0
        found = np.c_[sols.x["a"], sols.x["b"]]
        np.testing.assert_allclose(found, list(map(expected, strengths)), atol=1e-6)


def test_constraints_that_cannot_be_met_have_their_own_status():
    A = pd.DataFrame([[1, 1, 1], [2, 2, 2], [1, 0, 0]])
    b = np.array([[1, 2, 0.2], [1, 3, 0.2], [4, 8, 1], [3, 6, 1], [1, 2, -1e-6], [np.nan, 2, 0]])
    solve = lambda b: ag.minimize(distance, [0, 0, 0], (1.0,), bounds=(0, 1), equality=(A, b))
    sols = jax.jit(jax.vmap(solve))(b)
    assert sols.success.tolist() == [True, False, False, True, False, False]
    assert (sols.status[~sols.success] == ag.Status.INFEASIBLE).all() and "equality" in sols.message
    assert np.isfinite(sols.x).all()


def test_a_linear_objective_ends_on_a_vertex_or_is_unbounded():
    def solve(lower):
        equality = scipy.sparse.csr_array([[1.0, 1, 1]]), 1
        return ag.minimize(
            jnp.dot, [0, 0, 0], ([3.0, 1, 2],), bounds=(lower, None), equality=equality
        )

    assert solve(0.0).success and np.allclose(solve(0.0).x, [0, 1, 0])
    assert solve(-np.inf).status == ag.Status.NO_MINIMISER


@pytest.mark.parametrize("options", [{}, dict(bounds=(-0.3, 0.6), prox=ag.prox.l1(0.05))])
def test_derivatives_match_finite_differences(options):
    rng, (X, y) = np.random.default_rng(0), regression(40, 8)
    inputs = y, rng.normal(size=(2, 8)), rng.normal(size=2) / 4

    @jax.jit
    def score(y, A, b):
        fun = objectives.least_squares
        sol = ag.minimize(fun, np.zeros(8), (X, y), equality=(A, b), tol=1e-11, **options)
        return sol.x @ np.arange(8) + sol.value

    for i, gradient in enumerate(jax.jit(jax.grad(score, (0, 1, 2)))(*inputs)):
        step = 1e-6 * rng.normal(size=gradient.shape)
        ahead, behind = (score(*inputs[:i], inputs[i] + s, *inputs[i + 1 :]) for s in (step, -step))
        assert np.isclose(np.vdot(gradient, step), (ahead - behind) / 2, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(equality=np.ones((2, 3))), "must be a pair"),
        (dict(equality=(np.ones((1, 2)), [1])), "each of the 3 unknowns"),
        (dict(equality=(np.ones((2, 3)), [1, 2, 3])), "each row"),
        (dict(equality=(np.ones((1, 3)), None)), "b is not an array"),
        (dict(equality=(np.ones((2000, 3)), 0)), "1 to 1,024 rows"),
        (dict(equality=([1, 1, 1], 1), prox=ag.prox.group_lasso(1.0)), "combines only"),
        (dict(equality=([1, 1, 1], 1), variant="paper"), "equality"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ag.minimize(distance, [0, 0, 0], (1.0,), **options)
