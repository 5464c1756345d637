"""Tails that several entries run down together, and their neighbours that have a minimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from examples.benchmarks import generated, objectives, separation


@pytest.mark.parametrize(
    ("kinds", "first"),
    [
        (["logistic", "random start", "ridge"], 0),
        (["logistic", "random start", "ridge"], 1),
        (["squared hinge"], 0),
        (["limited memory"], 1),
        (["nonnegative"], 0),
        (["equality"], 1),
        (["projection"], 1),
    ],
)
def test_the_status_agrees_with_stiemkes_lemma(kinds, first):
    wrong = []
    for kind in kinds:
        for seed in range(first, 200, 2):
            design, is_separated, status = separation.fit(kind, seed)
            ends = [ag.Status.SUCCESS, ag.Status.STALLED]
            if status not in ([ag.Status.NO_MINIMISER] if is_separated else ends):
                wrong.append((design, kind, seed, status))
    # Splines on so few rows are a known limit.
    assert len(wrong) <= 2 and {design for design, *_ in wrong} <= {"splines"}, wrong


def test_a_narrow_cone_of_recession_is_found_along_the_newton_step(monkeypatch):
    monkeypatch.setattr(separation, "DESIGNS", {"splines": 1.0})
    fits = [separation.fit("logistic", seed) for seed in range(0, 400, 2)]
    found = [status == ag.Status.NO_MINIMISER for _, is_separated, status in fits if is_separated]
    assert len(found) > 50 and np.mean(found) > 0.92
    assert all(fit.is_separated for fit in fits if fit.status == ag.Status.NO_MINIMISER)


def test_an_entry_recedes_though_others_have_pushed_its_rows_out_of_sight(monkeypatch):
    monkeypatch.setattr(separation, "DESIGNS", {"splines": 1.0})
    fits = [separation.fit("limited memory", seed) for seed in range(450_000, 451_500, 2)]
    found = [status == ag.Status.NO_MINIMISER for _, is_separated, status in fits if is_separated]
    assert len(found) > 150 and np.mean(found) > 0.92


@pytest.mark.parametrize(("kind", "seed"), [("L1", 427175), ("projection", 427839)])
def test_slope_that_a_rounded_ray_borrows_is_no_rise(kind, seed):
    assert separation.fit(kind, seed)[1:] == (True, ag.Status.NO_MINIMISER)


def test_one_entry_recedes_among_collapsed_entries_that_cannot(monkeypatch):
    monkeypatch.setattr(separation, "DESIGNS", {"splines": 1.0})
    for seed in [430210, 430216, 430548]:
        assert separation.fit("logistic", seed)[1:] == (True, ag.Status.NO_MINIMISER), seed


@pytest.mark.parametrize("seed", [12262, 13098])
def test_a_faint_rise_beyond_an_exponential_is_not_taken_for_rounding(seed, float32):
    case = generated.draw(seed)
    sol = ag.minimize(generated.objective, case.x0, (case.data,))
    assert sol.status in (ag.Status.SUCCESS, ag.Status.STALLED)
    assert case.error(sol.x) <= 30 * case.tol


def test_the_search_for_a_tail_keeps_within_the_bounds():
    seen, lower, upper = [], np.array([1, 1, 1, 1]), np.array([np.inf, 2, 9, 9])

    def fun(x, ridge):
        jax.debug.callback(seen.append, x)
        return jnp.exp(-x[0]) + ridge * x[0] ** 2 + jnp.cosh(x[1] - 3) + jnp.cosh(x[2] - x[3])

    for ridge, status in [(0.0, ag.Status.NO_MINIMISER), (1e-20, ag.Status.SUCCESS)]:
        assert ag.minimize(fun, [2, 1, 3, 4], (ridge,), bounds=(lower, upper)).status == status
    assert np.all((lower <= np.array(seen)) & (np.array(seen) <= upper))


def test_the_reference_heeds_bounds_equalities_and_small_values():
    A, free, E = np.array([[1.0, -1]]), np.ones(2), np.zeros((1, 2))
    assert separation.separates(A, -free, free, E)
    assert not separation.separates(np.r_[A, -A], -free, free, E)
    assert not separation.separates(A, [-1, 0], [0, 1], E)
    assert not separation.separates(A, -free, free, A)
    assert not separation.separates(np.r_[A, -1e-8 * A], -free, free, E)


def test_a_level_of_zero_counts_from_a_start_high_on_the_exponentials(float32):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        X = np.c_[np.ones(200), rng.normal(size=(200, 8)), np.arange(200) < 10]
        counts = rng.poisson(5, 200) * (1 - X[:, -1])
        sol = ag.minimize(objectives.poisson, 3 * rng.normal(size=10), (X, counts, 1.0))
        assert sol.status == ag.Status.NO_MINIMISER, seed


def test_a_high_exponential_does_not_hide_the_rise_beyond_a_low_one(float32):
    fun = lambda x, centre: jnp.sum(jnp.exp(x - centre) - (x - centre))
    for seed in [*range(300), 1133, 1419, 2525]:  # the last are thrown far onto linear ground
        rng = np.random.default_rng(seed)
        centre, offset = rng.normal(size=(2, 20))
        offset[:4] = rng.uniform(-60, 60, 4)
        sol = ag.minimize(fun, centre + offset, (centre,))
        assert sol.success and abs(sol.x - centre).max() < 3e-3, seed
