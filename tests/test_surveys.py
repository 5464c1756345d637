"""The parts of a Hessian survey, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from accgraal_jax.solver import hessian_survey
from accgraal_jax.solver.inversion import invert
from examples.benchmarks import objectives
from tests.common import regression


@pytest.mark.parametrize("rank", [6, 4])
def test_the_inverse_solves_definite_and_singular_systems(rank):
    rng, inverted = np.random.default_rng(rank), jax.jit(invert)
    for _ in range(20):
        root = rng.normal(size=(6, rank)) * 10 ** rng.uniform(-4, 4, (6, 1))
        H, unit = root @ root.T, np.sum(root**2, axis=1) ** -0.5
        found, g = inverted(H, unit, 1e-6, False), root @ rng.normal(size=rank)
        assert found.flat == (rank < 6) and np.all(np.diag(found.matrix) > 0)
        np.testing.assert_allclose(unit * (H @ (found.matrix @ g)), unit * g, atol=1e-6)


def test_a_hessian_formed_in_batches_is_the_hessian(monkeypatch):
    monkeypatch.setattr(hessian_survey, "_MOST_ENTRIES", 500)
    X, y = regression(53, 7)
    sol = ag.minimize(objectives.least_squares, np.zeros(7), (X, y), max_steps=1)
    np.testing.assert_allclose(sol.state.method.metric.matrix, np.linalg.inv(X.T @ X / 53))


def test_one_hessian_solves_and_confirms_a_small_quadratic():
    X, y = regression(50, 7)
    sol = ag.minimize(objectives.least_squares, np.ones(7), (X, y))
    assert sol.success and sol.num_hvps == 7 and sol.num_evals <= 4
    np.testing.assert_allclose(sol.x, np.linalg.lstsq(X, y)[0])


def test_a_costly_hessian_is_not_formed_for_an_easy_problem():
    points = np.random.default_rng(0).normal(size=(400, 150))
    sol = ag.minimize(lambda x, p: jnp.mean(jnp.cosh(x - p)), np.zeros(150), (points,))
    assert sol.success and sol.num_hvps < 150
    expected = np.log(np.exp(points).sum(0) / np.exp(-points).sum(0)) / 2
    np.testing.assert_allclose(sol.x, expected, atol=1e-6)
