"""Derivatives of the solution against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accgraal_jax as ag
from examples.benchmarks import objectives
from tests.common import bowl, regression


@pytest.mark.parametrize("size", [4, 300])
def test_ridge_matches_its_closed_form_to_second_order(size):
    X, y = regression(2 * size, size)

    def objective(w, y, penalty):
        return objectives.least_squares(w, X, y) + penalty / 2 * w @ w

    def by_solver(p):  # the penalty is closed over, and y is an argument
        sol = ag.minimize(lambda w, y: objective(w, y, p[0]), np.zeros(size), (p[1] * y,))
        return jnp.stack([jnp.sum(jnp.sin(sol.x)), sol.value])

    def closed_form(p):
        w = jnp.linalg.solve(X.T @ X + len(y) * p[0] * np.eye(size), X.T @ (p[1] * y))
        return jnp.stack([jnp.sum(jnp.sin(w)), objective(w, p[1] * y, p[0])])

    def derivatives(f):
        return jax.jit(
            lambda p: (jax.jacrev(f)(p), jax.hessian(f)(p) if size == 4 else jax.jacfwd(f)(p))
        )

    p = jnp.array([0.3, 1.5])
    for found, expected in zip(derivatives(by_solver)(p), derivatives(closed_form)(p)):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


PENALTIES = {
    "elastic net and bounds": lambda p: dict(
        prox=ag.prox.elastic_net(p[0], p[1]), bounds=(-p[1], p[0])
    ),
    "group lasso": lambda p: dict(prox=ag.prox.group_lasso(2 * p[0], np.arange(6) // 2)),
    "ball": lambda p: dict(prox=ag.prox.projection(optax.projections.projection_l2_ball, p[0])),
}


@pytest.mark.parametrize("penalty", PENALTIES)
def test_penalised_solutions_match_finite_differences(penalty):
    X, y = regression(40, 6)

    def outcome(p):
        sol = ag.minimize(
            objectives.least_squares, np.zeros(6), (X, p[1] * y), tol=1e-11, **PENALTIES[penalty](p)
        )
        return jnp.sum(jnp.sin(sol.x + 1)) + sol.value

    def both(p):
        value, grad = jax.value_and_grad(outcome)(p)
        return jnp.append(grad, value), jnp.append(grad, value)

    p, differentiate = jnp.array([0.3, 0.8]), jax.jit(jax.jacfwd(both, has_aux=True))
    differences = [
        (differentiate(p + h)[1] - differentiate(p - h)[1]) / 2e-5 for h in 1e-5 * np.eye(2)
    ]
    jacobian, first = differentiate(p)
    np.testing.assert_allclose(jacobian, np.transpose(differences), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(first[:2], jacobian[2], rtol=1e-7)


def test_a_failed_lane_gives_nan_and_leaves_the_others():
    def outcome(centre, steps):
        sol = ag.minimize(
            lambda x: (bowl(x, centre), jnp.int32(1)), np.zeros(4), max_steps=steps, has_aux=True
        )
        return jnp.stack([jnp.sum(sol.x), sol.value])

    jacobians = jax.vmap(jax.jacrev(outcome))(np.ones((2, 4)), np.array([100, 0]))
    np.testing.assert_allclose(jacobians[0], [np.ones(4), np.zeros(4)], atol=1e-9)
    assert np.all(np.isnan(jacobians[1]))


def test_a_singular_hessian_gives_nan_for_x_but_not_for_the_value():
    def outcome(c):
        sol = ag.minimize(lambda x: (x[0] + x[1] - c) ** 2 + c**2, np.zeros(2))
        return jnp.stack([sol.x[0], sol.x[0] + sol.x[1], sol.value])

    np.testing.assert_allclose(jax.jacrev(outcome)(3.0), [np.nan, 1, 6], rtol=1e-6)


def test_an_undifferentiated_call_holds_no_linear_solve():
    assert "linear_solve" not in str(
        jax.make_jaxpr(lambda c: ag.minimize(bowl, np.zeros(4), (c,)).x)(np.ones(4))
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_value_on_a_simplex_follows_the_envelope_theorem(dtype):
    X, y = (array.astype(dtype) for array in regression(40, 6))

    def value(scale):
        fun = lambda w: objectives.least_squares(w, X, y / 9) + scale * w @ w
        sol = ag.minimize(fun, np.zeros(6, dtype), prox=optax.projections.projection_simplex)
        return sol.value, sol.x @ sol.x

    with jax.enable_x64(dtype == "float64"):
        found, expected = jax.grad(value, has_aux=True)(2.0)
    np.testing.assert_allclose(found, expected, rtol=1e-3)
