"""The nuclear norm and the positive semidefinite cone, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from tests.common import train


def shrink(matrix, threshold):
    U, s, Vt = np.linalg.svd(matrix, full_matrices=False)
    return U * np.maximum(s - threshold, 0) @ Vt


def clip(matrix, shift=0):
    values, V = np.linalg.eigh((matrix + matrix.T) / 2 - shift * np.eye(len(matrix)))
    return V * np.maximum(values, 0) @ V.T


def distance(W, target):
    return jnp.sum((W - target) ** 2) / 2


@pytest.mark.parametrize(("dtype", "atol"), [("float64", 1e-6), ("float32", 2e-3)])
def test_matrix_completion_with_a_free_offset(dtype, atol):
    rng = np.random.default_rng(0)
    full, seen = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 14)) + 5, rng.random((20, 14)) < 0.6
    fun = lambda p, full: distance(seen * (p["W"] + p["b"]), seen * full)
    x0 = {"W": np.zeros((20, 14), dtype), "b": np.zeros((), dtype)}
    sol = ag.minimize(fun, x0, (full.astype(dtype),), prox=ag.prox.nuclear(1.0))
    assert sol.success and sol.unique and abs(sol.grad["b"]) < 100 * atol
    np.testing.assert_allclose(shrink(sol.x["W"] - sol.grad["W"], 1), sol.x["W"], atol=10 * atol)
    values = np.linalg.svd(sol.x["W"])[1]
    assert np.sum(values > 1e-3) < 5
    assert np.isclose(sol.value, fun(sol.x, full) + values.sum(), rtol=atol)


def test_a_weighted_nearest_covariance_under_vmap(float32):
    rng = np.random.default_rng(0)
    targets, weights = rng.normal(size=(3, 6, 6)), rng.uniform(1, 3, (6, 6))
    fun = lambda W, target: distance(weights * W, weights * target)
    sols = jax.vmap(lambda t: ag.minimize(fun, np.eye(6), (t,), prox=ag.prox.psd()))(targets)
    assert sols.success.all() and (sols.x == sols.x.mT).all()
    for x, grad in zip(sols.x, sols.grad):
        np.testing.assert_allclose(clip(x - grad / 9), x, atol=1e-3)


def test_statuses():
    fun = lambda W, sign: sign * jnp.trace(W)
    solve = lambda sign: ag.minimize(fun, np.eye(3), (sign,), prox=ag.prox.psd())
    assert solve(1.0).success and not solve(1.0).x.any()
    assert solve(-1.0).status == ag.Status.NO_MINIMISER
    strengths = ag.prox.nuclear([2, 0.5, -1])
    with pytest.raises(ValueError, match="zero or more"):
        ag.sweep(fun, np.eye(3), (1.0,), in_axes=None, prox=strengths, prox_axes=0)
    solve = jax.jit(lambda a: ag.minimize(fun, np.eye(3), (1.0,), prox=ag.prox.nuclear(a)).status)
    expected = [ag.Status.SUCCESS, ag.Status.NO_MINIMISER, ag.Status.BAD_BOUNDS]
    assert [solve(a) for a in (2.0, 0.5, -1.0)] == expected


@pytest.mark.parametrize("shape", [(6, 5), (5, 7), (5, 5)])
def test_derivatives_survive_repeated_values(shape):
    rng, is_square = np.random.default_rng(0), shape[0] == shape[1]
    U, V = (np.linalg.qr(rng.normal(size=(side, 5)))[0] for side in shape)
    target, probe = U * [3, 3, 3, 0, 0] @ (U if is_square else V).T, rng.normal(size=shape)

    def score(target, a):
        prox, shift = (ag.prox.psd(), a * np.eye(5)) if is_square else (ag.prox.nuclear(a), 0)
        return jnp.vdot(probe, ag.minimize(distance, 0 * probe, (target - shift,), prox=prox).x)

    by_target, by_strength = jax.jit(jax.grad(score, (0, 1)))(target, 1.0)
    exact, step = clip if is_square else shrink, 1e-6 * rng.normal(size=shape)
    change = exact(target + step, 1 + 1e-6) - exact(target - step, 1 - 1e-6)
    found = jnp.vdot(by_target, step) + 1e-6 * by_strength
    assert found == pytest.approx(np.vdot(probe, change) / 2, rel=1e-5)


def test_in_optax():
    target = np.random.default_rng(0).normal(size=(4, 4))
    for prox, expected in (
        (ag.prox.nuclear(1.0), shrink(target, 1)),
        (ag.prox.psd(), clip(target)),
    ):
        state = train(ag.accgraal(prox=prox), lambda W: distance(W, target), jnp.eye(4), 60)[1]
        np.testing.assert_allclose(ag.best_params(state), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "prox", "words"),
    [
        ((3,), ag.prox.nuclear(), "two axes"),
        ((2, 2, 2), ag.prox.psd(), "two axes"),
        ((2, 3), ag.prox.psd(), "square"),
        ((2, 3), ag.prox.nuclear(np.ones(3)), "for each matrix"),
    ],
)
def test_bad_shapes_are_named(shape, prox, words):
    with pytest.raises(ValueError, match=words):
        ag.minimize(distance, np.zeros(shape), (1.0,), prox=prox)
