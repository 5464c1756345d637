"""The metrics and the vector arithmetic against textbook formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import accgraal_jax as ag
from accgraal_jax._src import vectors
from accgraal_jax._src.metric import Dense, LimitedMemory
from accgraal_jax._src.metric.diagonal import Secant, revise_diagonal
from tests.common import train

YES, NO = jnp.asarray(True), jnp.asarray(False)


def pairs(count, n=7):
    rng = np.random.default_rng(0)
    for _ in range(count):
        s = rng.normal(size=n)
        y = s * rng.uniform(0.2, 5, n)
        s, y = np.array([s, y]) / np.sqrt(s @ y)
        yield Secant(jnp.asarray(s), jnp.asarray(y), YES, jnp.asarray(1.0), NO, NO)


def bfgs(M, s, y):
    V = np.eye(len(s)) - np.outer(y, s)
    return V.T @ M @ V + np.outer(s, s)


def test_dense_is_inverse_bfgs():
    metric, M = Dense.empty(jnp.zeros(7)), np.eye(7)
    for pair in pairs(5):
        metric, M = metric.learn(pair), bfgs(M, pair.s, pair.y)
    np.testing.assert_allclose(metric.matrix, M, atol=1e-12)


@pytest.mark.parametrize("memory", [1, 5])
def test_limited_memory_is_bfgs_on_its_last_pairs(memory):
    metric, kept = LimitedMemory.empty(jnp.zeros(7), memory), []
    for pair in pairs(8):
        metric = metric.learn(pair)
        kept.append(metric.last)
    M = np.diag(metric.diagonal)
    for s, y in kept[-memory:]:
        M = bfgs(M, s, y)
    v = np.arange(7.0)
    np.testing.assert_allclose(metric.apply(v), M @ v, atol=1e-11)


def test_a_confined_move_stays_inside_and_lowers_the_model():
    rng = np.random.default_rng(1)
    for _ in range(3):
        root, slope = rng.normal(size=(6, 6)), rng.normal(size=6)
        H, lower, upper = root @ root.T, -rng.random(6).round(0), rng.random(6)
        metric = Dense(diagonal=jnp.ones(6), matrix=jnp.linalg.inv(H))
        d = metric.descend_within(slope, lower, upper)
        model = lambda d, slope=slope, H=H: slope @ d + d @ H @ d / 2
        least = scipy.optimize.minimize(model, 0 * d, bounds=list(zip(lower, upper))).fun
        assert np.all((lower <= d) & (d <= upper)) and least - 1e-8 <= model(d) < 0


@pytest.mark.parametrize("metric", ["diagonal", "dense", "limited_memory"])
def test_metrics_in_the_transformation_undo_raw_scales(metric):
    fun = lambda p: jnp.sum((np.array([1e-2, 1, 1e2]) * (p["w"] - 1)) ** 2) + (p["b"] - 2) ** 2
    _, state, _ = train(ag.accgraal(metric=metric), fun, {"w": jnp.zeros(3), "b": 0.0}, 1500)
    np.testing.assert_allclose(vectors.ravel(ag.best_params(state)), [2, 1, 1, 1], atol=1e-5)


def test_an_estimate_overrules_far_entries_or_where_units_are_mixed_all():
    ones = np.ones(1000)
    revised = revise_diagonal(ones, 7 * np.r_[1e4, 3, ones[2:]])
    np.testing.assert_allclose(revised, np.r_[1e4, ones[1:]], rtol=0.02)
    mixed = np.geomspace(1, 1e12, 1000)
    np.testing.assert_allclose(revise_diagonal(ones, mixed), mixed)


def test_restriction_inverts_the_block_of_the_free_entries():
    root, held = np.random.default_rng(0).normal(size=(6, 9)), np.arange(6) % 3 == 0
    H = root @ root.T
    M = Dense(diagonal=jnp.ones(6), matrix=jnp.linalg.inv(H)).restrict(jnp.asarray(held)).matrix
    np.testing.assert_allclose(M[~held][:, ~held], np.linalg.inv(H[~held][:, ~held]))


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("size", [5, 4099, 3_000_000])
def test_sums_keep_their_digits_in_float32(size, devices, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    x = np.random.default_rng(0).random(size).astype(np.float32)
    totals = vectors.sums(lambda x: (x, x * x), [jnp.asarray(x), jnp.zeros((0, 2), "float32")])
    np.testing.assert_allclose(totals, [x.sum(dtype=float), (x**2).sum(dtype=float)], rtol=2e-6)
