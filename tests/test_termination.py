"""The termination test alone, at points whose distance from a minimiser is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from accgraal_jax._src.newton import system
from accgraal_jax._src.termination import noise, recession, tail
from accgraal_jax._src.termination.estimate import error_scale, estimate
from tests.common import problem_of

N, TOL = 8, 1e-6
Q = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]
ONE = np.ones(N)


@jax.jit
def examine(x, curvatures, slopes=0 * ONE, barrier=0 * ONE):
    """A rotated quadratic about 1, with a slope and a barrier at 0.999999999 if asked for."""

    def fun(x):
        z, room = Q @ (x - 1), jnp.where(barrier > 0, x - 1 + 1e-9, 1)
        return curvatures @ z**2 / 2 + slopes @ z + barrier @ (room - jnp.log(room))

    problem = problem_of(fun, N)
    point, H = problem.expand(x)
    u = jnp.diag(jax.hessian(fun)(x)) ** -0.5
    return estimate(problem, point, H, u, None, jnp.asarray(TOL), jnp.int32(0))


@pytest.mark.parametrize("weakest", [1, 1e-4, 1e-9])
@pytest.mark.parametrize("distance", [1e-5, 1e-2])
def test_the_step_is_the_distance_even_along_a_direction_that_the_gradient_hides(weakest, distance):
    x = 1 + distance * Q[0] + 1e-8 * Q[1]
    found = examine(x, np.r_[weakest, ONE[1:]])
    assert found.step == pytest.approx(distance * abs(Q[0]).max() / 2, rel=0.15)
    assert found.steady and not found.flat and found.error <= TOL
    np.testing.assert_allclose(found.end.x, 1, atol=TOL)


@pytest.mark.parametrize("slope", [0, 1e-12, 1e-3])
def test_a_direction_without_curvature_passes_only_without_a_slope(slope):
    x = 1 + 3 * Q[0] + 1e-8 * Q[1]
    found = examine(x, np.r_[0, ONE[1:]], np.r_[slope, 0 * ONE[1:]])
    assert found.flat and (found.error <= TOL if slope == 0 else found.error == np.inf)
    moved = Q[0] @ (found.end.x - x)
    assert abs(moved) < 1e-7 if slope == 0 else moved < -100
    np.testing.assert_allclose(Q[1:] @ (found.end.x - 1), 0, atol=1e-7 - 1e-6 * moved)


def test_a_slope_whose_curvature_is_lost_in_rounding_is_followed_to_its_end():
    found = examine(1 + 3 * Q[0], np.r_[1e-15, ONE[1:]])
    assert found.flat and found.slopes and abs(Q[0] @ (found.end.x - 1)) < 0.5


def test_a_step_that_was_not_solved_for_does_not_count_as_contracting():
    def contracts(condition):
        curvatures = np.geomspace(1, condition, 1000)
        problem = problem_of(lambda x: curvatures @ (x - 1) ** 2, 1000)
        point, H = problem.expand(jnp.full(1000, 0.5))
        found = estimate(problem, point, H, jnp.ones(1000), None, jnp.asarray(TOL), jnp.int32(0))
        return found.contracts

    assert contracts(10) and not contracts(1e10)


def test_a_mean_of_gradients_has_less_rounding(float32):
    rng = np.random.default_rng(0)
    A, x = rng.normal(size=(200, 200)).astype("f4"), rng.normal(size=200).astype("f4")
    b = A @ x
    problem = problem_of(lambda x: jnp.sum((A @ x - b) ** 2) / 2, 200)
    exact = A.T @ (A.astype(float) @ x - b)
    point = problem.evaluate(jnp.asarray(x))
    mean, _ = noise.averaged(problem, point, jnp.bool(True), jnp.int32(0))
    assert np.linalg.norm(mean.grad - exact) < np.linalg.norm(point.grad - exact) / 4


@pytest.mark.parametrize("edge", [0, 0.9999])
def test_a_coarse_gradient_counts_as_error_though_another_entry_is_near_its_edge(edge, float32):
    def fun(x):  # the second entry's gradient moves in steps, a tenth of x apart
        coarse = (1 + 1e-6 * (x[1] - 1)) ** 2 / 2e-6 - x[1]
        return (x[0] - 1) ** 2 + coarse - 1e-14 * jnp.log(x[2] - edge)

    problem, x = problem_of(fun, 3), jnp.ones(3)
    point, H = problem.expand(x)
    u = jnp.diag(jax.hessian(fun)(x)) ** -0.5
    here, tol = system.at(point, H, None, u), jnp.float32(3e-4)
    hidden, _ = noise.in_faint_entries(problem, here, point, u / 2, tol, jnp.bool(True))
    assert hidden > 10 * tol


@pytest.mark.parametrize("weight", [1, 1e-12, 1e-17])
def test_the_hessian_is_not_steady_beside_a_barrier_however_faint(weight):
    found = examine(1 + 1e-7 * np.eye(N)[1], ONE, barrier=weight * np.eye(N)[0])
    assert not found.steady


def test_the_error_scale_follows_the_units():
    x, u, units = np.array([1.0, 1e-9, -3]), np.array([1.0, 1, 2]), np.array([1, 1e-6, 1])
    scale = functools.partial(error_scale, x0=0 * x, tol=jnp.asarray(TOL))
    np.testing.assert_allclose(scale(units * x, u=7 * units * u), units * scale(x, u=u))
    np.testing.assert_allclose(scale(x, u=u, share=1.0 * (x > 0.5)), [2.5, 1e-9, 3], rtol=0.01)


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x: jnp.exp(-x), True),
        (lambda x: jnp.logaddexp(0, x) - x, True),
        (lambda x: -jax.scipy.stats.norm.logcdf(x), True),
        (lambda x: jnp.maximum(1 - x, 0) ** 2, False),
        (lambda x: jnp.maximum(1 - x, 0) ** 3, False),
        (lambda x: jnp.exp(-x) + 1e-30 * x**2, False),
        (lambda x: -1e-9 * x + jnp.exp(-x) + jnp.exp(x - 1e4), False),
        (lambda x: 0 * x, False),
    ],
)
def test_a_tail_is_told_from_a_hinge_a_far_minimiser_and_level_ground(fun, expected):
    problem, x = problem_of(lambda x: fun(x[0]), 1), jnp.array([50.0])
    assert tail.is_tail(problem, x, 0 * x, x, x, jnp.zeros(()))[0] == expected


@pytest.mark.parametrize(
    ("loss", "expected"), [(jax.nn.softplus, True), (lambda z: jnp.maximum(1 + z, 0) ** 2, False)]
)
def test_a_tail_is_seen_though_another_entry_has_done_the_travelling(loss, expected):
    problem = problem_of(lambda x: loss(-x[0] - x[1]) + (x[0] - 1000) ** 2, 2)
    x, v = jnp.array([1000.0, 1]), jnp.array([0.0, 1])
    assert tail.is_tail(problem, x, 0 * x, x, v, jnp.zeros(()))[0] == expected


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (jnp.square, True),
        (optax.huber_loss, True),
        (lambda z: jax.nn.relu(1 - z) ** 2, True),
        (lambda z: jax.nn.relu(1 - z) ** 3, False),
        (jax.nn.softplus, False),
        (lambda z: jnp.where(z > 0, z**2, jnp.exp(z)), False),
    ],
)
def test_only_a_piecewise_quadratic_is_spared_the_search_for_a_tail(loss, expected):
    def is_spared(A):
        return problem_of(lambda x: jnp.sum(loss(A @ x)), N).is_piecewise_quadratic

    assert is_spared(Q) == jax.jit(is_spared)(Q) == expected


def test_entries_that_f_pulls_back_are_dropped_in_finitely_many_looks():
    problem = problem_of(lambda x: jnp.sum(jnp.exp(-x)) + x[1] ** 2, 3)
    x = jnp.ones(3)
    v, looks = recession._unopposed(problem, x, jnp.array([1, 1, jnp.nan]), problem.evaluate(x))
    np.testing.assert_array_equal(v, [1, 0, np.nan])
    assert looks == 2
