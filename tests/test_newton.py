"""The Hessian, its inverse and the Krylov solver, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import accgraal_jax as ag
from accgraal_jax._src.newton import hessian, krylov, linearisation
from accgraal_jax._src.newton.inversion import invert
from accgraal_jax._src.termination import constants
from examples.benchmarks import objectives
from tests.common import regression


@pytest.mark.parametrize("rank", [6, 4])
def test_the_inverse_solves_definite_and_singular_systems(rank):
    rng, inverted = np.random.default_rng(rank), jax.jit(invert)
    for _ in range(20):
        root = rng.normal(size=(6, rank)) * 10 ** rng.uniform(-4, 4, (6, 1))
        H, u = root @ root.T, np.sum(root**2, axis=1) ** -0.5
        M, g = inverted(H, u), root @ rng.normal(size=rank)
        assert np.linalg.eigvalsh(M / u / u[:, None]).min() > 0
        np.testing.assert_allclose(u * (H @ (M @ g)), u * g, atol=1e-6)


@pytest.mark.parametrize("rank", [20, 15])
def test_conjugate_residuals_give_the_shortest_solution_and_leave_what_is_flat(rank):
    @jax.jit
    def solve(K, b):
        task = krylov.Task(b, jnp.full(20, 1e10), jnp.int32(200))
        return krylov.solve(lambda z: K @ z, lambda r: r, task, constants.flat_curvature(b.dtype))

    rng = np.random.default_rng(rank)
    for _ in range(10):
        Q, b = np.linalg.qr(rng.normal(size=(20, rank)))[0], rng.normal(size=20)
        K = Q * np.geomspace(0.01, 1, rank) @ Q.T
        found = solve(K, b)
        assert found.finished and found.flat == (rank < 20) and found.gain >= 99
        np.testing.assert_allclose(found.solution, np.linalg.pinv(K, 1e-10) @ b, atol=0.01)
        np.testing.assert_allclose(found.left, b - Q @ (Q.T @ b), atol=1e-5)


def test_probes_find_the_scale_of_each_row():
    X, _ = regression(900, 300)
    X *= 10 ** np.random.default_rng(0).uniform(-4, 4, 300)
    H = jnp.asarray(X.T @ X)
    found = hessian.estimate_diagonal(lambda v: H @ v, jnp.ones(300), jnp.int32(0)).diagonal
    assert np.all(abs(np.log10(found / np.diag(H))) < 2)  # of the 16 digits that they span
    found = hessian.estimate_diagonal(lambda v: H @ v, found**-0.5, jnp.int32(8)).diagonal
    assert np.all(abs(np.log10(found / np.diag(H))) < 1)


def test_one_product_follows_a_small_change_of_the_diagonal_and_refuses_a_large_one():
    D = jnp.geomspace(1e-6, 1e6, 50)
    earlier = hessian.estimate_diagonal(lambda v: D * v, jnp.ones(50), jnp.int32(0))
    found, holds = hessian.follow_diagonal(lambda v: 1.2 * D * v, earlier)
    np.testing.assert_allclose(found, 1.2 * D)
    assert holds and not hessian.follow_diagonal(lambda v: D.at[7].set(0) * v, earlier)[1]


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x: jnp.mean((jnp.cumsum(x) - 1) ** 2), True),
        (lambda x: x @ x + jnp.sum(jnp.square(jnp.diff(x))), True),
        (lambda x: jnp.sum(jnp.maximum(x, 0) ** 2), False),
        (lambda x: x @ x + x[0] ** 4, False),
    ],
)
def test_a_quadratic_is_known_by_its_trace(fun, expected):
    assert linearisation.is_affine(jax.grad(fun), jnp.ones(3)) == expected


def test_a_hessian_formed_in_batches_is_the_hessian(monkeypatch):
    monkeypatch.setattr(hessian, "_MOST_ENTRIES", 500)
    monkeypatch.setattr(hessian, "_MOST_ACCELERATOR_ENTRIES", 500)
    X, y = regression(53, 7)
    sol = ag.minimize(objectives.least_squares, np.zeros(7), (X, y), max_steps=1)
    np.testing.assert_allclose(sol.state.method.metric.matrix, np.linalg.inv(X.T @ X / 53))


def test_a_small_quadratic_takes_a_few_steps():
    X, y = regression(50, 7)
    sol = ag.minimize(objectives.least_squares, np.ones(7), (X, y))
    assert sol.success and sol.num_hvps <= 21 and sol.num_evals <= 7
    np.testing.assert_allclose(sol.x, np.linalg.lstsq(X, y)[0])


def test_an_accelerator_forms_a_large_hessian_sooner(monkeypatch):
    X, y = regression(2000, 300)
    X = X @ np.triu(np.ones((300, 300)))
    found = {}
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda platform=platform: platform)
        found[platform] = ag.minimize(objectives.logistic, np.zeros(300), (X, np.sign(y), 0.1))
        jax.clear_caches()
    assert all(sol.success for sol in found.values())
    assert found["gpu"].num_evals < found["cpu"].num_evals
    np.testing.assert_allclose(found["gpu"].x, found["cpu"].x, atol=1e-6)


def test_a_costly_hessian_is_not_formed_for_an_easy_problem():
    points = np.random.default_rng(0).normal(size=(400, 150))
    sol = ag.minimize(lambda x, p: jnp.mean(jnp.cosh(x - p)), np.zeros(150), (points,))
    assert sol.success and sol.num_hvps < 150
    expected = np.log(np.exp(points).sum(0) / np.exp(-points).sum(0)) / 2
    np.testing.assert_allclose(sol.x, expected, atol=1e-6)


@pytest.mark.parametrize("lower", [None, 0])
def test_a_large_hessian_is_factorised_once_the_run_has_cost_as_much(lower):
    X, y = regression(900, 300)
    X = np.cumsum(np.cumsum(X, axis=1), axis=1)  # a condition number of 10¹⁰
    bounds = None if lower is None else (lower, None)
    sol = ag.minimize(objectives.least_squares, np.zeros(300), (X, y), bounds=bounds)
    expected = np.linalg.lstsq(X, y)[0] if lower is None else scipy.optimize.nnls(X, y)[0]
    assert sol.success and sol.num_evals < 1000
    assert not hasattr(sol.state.method.metric, "factor")
    np.testing.assert_allclose(sol.x, expected, atol=1e-5 * abs(expected).max())
