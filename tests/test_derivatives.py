"""Derivatives of the solution against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accgraal_jax as ag
from examples.benchmarks import objectives
from tests.common import CENTRE, STIFFNESS, bowl, regression, train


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


def test_failed_lanes_can_be_masked_whatever_they_hold():
    def total(scale, mask):
        solve = lambda c: ag.minimize(lambda x: scale * (c * x**2 + x + 1) + x, 0.0)
        sols = jax.vmap(solve)(jnp.array([1.0, -1.0, np.nan]))
        return jnp.sum(jnp.where(sols.success | ~mask, sols.value + sols.x, 0))

    derivative = jax.jit(jax.grad(total))
    assert derivative(1.0, True) == pytest.approx(1.5) and np.isnan(derivative(1.0, False))


def test_a_lassos_derivative_after_gtol_is_that_of_its_answer():
    X, y = regression(40, 100)
    solve = lambda a, **stop: (
        ag.minimize(objectives.least_squares, np.zeros(100), (X, y), prox=ag.prox.l1(a), **stop).x
    )
    exact, rough = solve(0.3), jax.jacfwd(lambda a: solve(a, gtol=0.5))(0.3)
    free, expected = X[:, exact != 0], np.zeros(100)
    expected[exact != 0] = -np.linalg.solve(free.T @ free / 40, np.sign(exact[exact != 0]))
    np.testing.assert_allclose(rough, expected, atol=1e-6)


@pytest.mark.parametrize("size", [5, 500])
def test_a_projection_with_a_wrong_jacobian_is_solved_but_gives_nan(size):
    def project(v):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            over = jnp.maximum(v - middle, 0).sum() > 1
            return jnp.where(over, middle, ends[0]), jnp.where(over, ends[1], middle)

        ends = jax.lax.stop_gradient((v.min() - 1, v.max()))
        return jnp.maximum(v - jax.lax.fori_loop(0, 70, halve, ends)[0], 0)

    target = 1 + np.random.default_rng(0).random(size) / size

    def solve(a):
        sol = ag.minimize(lambda w: jnp.sum((w - a * target) ** 2), np.zeros(size), prox=project)
        return sol.x[1], sol

    slope, sol = jax.grad(solve, has_aux=True)(0.8)
    assert sol.success and np.isnan(slope)
    np.testing.assert_allclose(sol.x, project(0.8 * target), atol=1e-8)


def after_updates(options, penalty, steps):
    fun = lambda x: bowl(x) + jnp.sum(jnp.logaddexp(x, 0)) + penalty * x @ x / 2
    params, state, _ = train(ag.accgraal(**options), fun, jnp.ones(4), steps)
    return jnp.stack([params.sum(), ag.best_params(state).sum()])


UNROLLED = [{}, dict(variant="paper"), dict(prox=ag.prox.l1(2.0)), dict(metric="limited_memory")]


@pytest.mark.parametrize("options", UNROLLED)
def test_unrolled_updates_match_finite_differences(options):
    run = jax.jit(lambda penalty: after_updates(options, penalty, 7))
    differences = (run(1 + 1e-6) - run(1 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jacrev(run)(1.0), differences, rtol=1e-5)


@pytest.mark.parametrize(("options", "x64"), [*((o, True) for o in UNROLLED), ({}, False)])
def test_unrolled_updates_past_convergence_give_the_implicit_derivative(options, x64):
    with jax.enable_x64(x64):
        found = jax.jacrev(after_updates, 1)(options, 1.0, 6000 if "variant" in options else 1000)
    fun = lambda x, p: bowl(x) + jnp.sum(jnp.logaddexp(x, 0)) + p * x @ x / 2
    solve = lambda p: ag.minimize(fun, np.ones(4), (p,), prox=options.get("prox")).x.sum()
    np.testing.assert_allclose(found, jax.grad(solve)(1.0), atol=1e-6 if x64 else 1e-2)


@pytest.mark.parametrize("variant", ["one_call", "paper"])
def test_a_python_loop_without_values_is_differentiable_and_makes_no_nan(variant):
    def after_steps(penalty):
        opt, w = ag.accgraal(variant=variant), jnp.zeros(4)
        fun, state = lambda w: bowl(w) + penalty * w @ w / 2, opt.init(w)
        for _ in range(4):
            grads = STIFFNESS * (w - CENTRE) + penalty * w
            updates, state = opt.update(grads, state, w, value_fn=fun)
            w += updates
        return w.sum()

    with jax.debug_nans(True):
        slope = (after_steps(1 + 1e-6) - after_steps(1 - 1e-6)) / 2e-6
    assert jax.grad(after_steps)(1.0) == pytest.approx(float(slope), rel=1e-5)
