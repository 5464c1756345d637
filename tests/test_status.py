"""Success only at a minimiser, and the right status elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accgraal_jax as ag
from examples.benchmarks import generated, objectives
from tests.common import CENTRE, bowl, regression

S = ag.Status
RATES, PRICES = np.array([0.5, 2, 7, 20]), np.array([1e3, 10, 1, 0.1])
SHARES, UNITS = np.array([1e-4, 0.01, 0.3, 2]), np.array([1e-4, 0.1, 10, 1e4])
MARGINS = np.array([[1, 0.2, 0, 1], [0.5, 1, 1, 0], [2, -0.3, 0, 0], [0.3, 0.4, -1, 1]])
ZERO, ONE = np.zeros(4), np.ones(4)


def own(array):
    """A copy: JAX caches a NumPy array's dtype across changes of precision."""
    return array.copy()


def exponential(x):
    return jnp.sum(jnp.exp(x) - own(RATES) * x)


def barrier(x):
    return jnp.sum(own(PRICES) * x - jnp.log(x))


# name: the objective, the start, and the minimiser or the status
HARD = {
    "easy": (bowl, ZERO, CENTRE),
    "gradient's square overflows": (
        lambda x: jnp.sum(jnp.cosh(x - own(CENTRE))),
        [60, -50, 40, 10],
        CENTRE,
    ),
    "flat, then a cliff": (exponential, -200 * ONE, np.log(RATES)),
    "shifted": (lambda x: bowl(x) + 1e8, ZERO, CENTRE),
    "scaled down": (lambda x: 1e-12 * bowl(x), ZERO, CENTRE),
    "scaled up": (lambda x: 1e12 * bowl(x), ZERO, CENTRE),
    "optimal start": (bowl, CENTRE, CENTRE),
    "start optimal to rounding": (lambda x: 1e3 * exponential(x), np.log(RATES), np.log(RATES)),
    "long linear approach": (
        lambda x: 4 * objectives.huber(x, np.eye(4), own(CENTRE), 1),
        [1e4, -1e4, 3e3, -5e3],
        CENTRE,
    ),
    "NaN value outside": (barrier, ONE, 1 / PRICES),
    "answer near the edge": (lambda x: jnp.sum(x * jnp.log(x / own(SHARES)) - x), ONE, SHARES),
    "no curvature at the answer": (lambda x: jnp.sum((x - own(CENTRE)) ** 4), 100 * ONE, CENTRE),
    "mixed units": (lambda x: jnp.sum((own(UNITS) * (x - own(CENTRE))) ** 2), ZERO, CENTRE),
    "answer at zero": (lambda x: jnp.sum(jnp.exp(x) - x), ONE, ZERO),
    "an ignored unknown": (lambda x: jnp.sum(jnp.cosh(x[1:] - 1)), ZERO, np.array([0, 1, 1, 1])),
    "no second derivative at the answer": (
        lambda x: abs(x[0]) ** 1.5 + jnp.sum((x[1:] - 1) ** 2),
        ZERO,
        np.array([0, 1, 1, 1]),
    ),
    "unbounded": (lambda x: own(CENTRE) @ x, ZERO, S.NO_MINIMISER),
    "unbounded in one direction": (
        lambda x: x[0] + jnp.sum((x[1:] - 1) ** 2),
        ZERO,
        S.NO_MINIMISER,
    ),
    "unbounded across the unknowns": (
        lambda x: 0.01 * jnp.sum(x) + jnp.sum((jnp.diff(x) - 1) ** 2),
        ZERO,
        S.NO_MINIMISER,
    ),
    "unbounded, ever more slowly": (lambda x: -jnp.sum(jnp.log(x)), ONE, S.NO_MINIMISER),
    "infimum not attained": (
        lambda x: jnp.mean(jnp.logaddexp(0, -own(MARGINS) @ x)),
        ZERO,
        S.NO_MINIMISER,
    ),
    "start outside the domain": (barrier, -ONE, S.BAD_START),
    "a lasso written as if smooth": (lambda x: bowl(x) + 9 * jnp.sum(abs(x)), ZERO, S.STALLED),
    "a kink": (lambda x: jnp.sum(abs(x - 1.1)) + 5 * abs(x[0] - 2 * x[1]), ZERO, S.STALLED),
}


def any_hard(x, which):
    return jax.lax.switch(which, [fun for fun, *_ in HARD.values()], x)


@pytest.mark.parametrize(
    ("x64", "options"),
    [
        (False, {}),
        (True, {}),
        (False, dict(metric=None)),
        (False, dict(metric="diagonal")),
        (False, dict(metric="limited_memory")),
        (False, dict(variant="paper")),
    ],
)
def test_hard_cases(x64, options):
    wrong, solved = [], 0
    for which, (name, (_, x0, expected)) in enumerate(HARD.items()):
        with jax.enable_x64(x64):
            sol = ag.minimize(any_hard, np.asarray(x0, float), (np.int32(which),), **options)
        runs_out = bool(options) and sol.status == S.MAX_STEPS  # as a slower method may
        if isinstance(expected, S):
            right = sol.status == expected and (options or sol.num_steps < 3000)
            right = right or (expected == S.STALLED and runs_out)
        else:
            error = np.max(abs(np.asarray(sol.x) - expected) / np.maximum(1, abs(expected)))
            close = error < (3e-3 if "no curvature" in name else 1e-3) ** (1.6 if x64 else 1)
            right = close if sol.success else runs_out
        solved += bool(sol.success)
        if not right:
            wrong.append((name, sol.message, sol.num_steps, sol.x))
    assert not wrong and solved >= 11


@pytest.mark.parametrize("x64", [False, True])
def test_exponentials_that_fall_at_different_rates_are_not_taken_for_a_tail(x64):
    def fun(x, Q, centre, which):
        return jnp.sum(
            jax.lax.switch(which, [jnp.cosh, lambda z: jnp.exp(z) - z], Q @ (x - centre))
        )

    for seed in [*range(36), 113, 153]:  # on the last, Accelerated GRAAL follows an overshoot
        rng = np.random.default_rng(seed)
        centre, offset = rng.normal(size=(2, 300))
        offset[:4] = rng.uniform(-60, 60, 4)
        Q = np.eye(300) + (seed % 4 > 1) * rng.normal(size=(300, 300)) / 170
        with jax.enable_x64(x64):
            sol = ag.minimize(fun, centre + offset, (Q, centre, np.int32(seed % 2)))
        assert sol.success, seed
        np.testing.assert_allclose(sol.x, centre, atol=1e-5 if x64 else 3e-3)


@pytest.mark.parametrize("size", [2, 20, 1000])
def test_generated_problems(size):
    solved = []
    for seed in range(40 if size == 1000 else 150):
        case = generated.draw(seed, (size,))
        sol = ag.minimize(generated.objective, case.x0, (case.data,), max_steps=2000)
        excused = case.coupling > 1e6 and case.x0.dtype == np.float32 and not sol.unique
        assert not sol.success or case.error(sol.x) <= 10 * case.tol or excused, case.description
        solved += [bool(sol.success)] * case.resolvable
    assert np.mean(solved) >= (0.9 if size == 1000 else 0.98)


def test_a_weak_direction_through_one_entry_of_many_in_mixed_units():
    for seed in (1013, 2881, 3097, 3601, 3895, 4435):
        case = generated.draw(seed, (2000,))
        sol = ag.minimize(generated.objective, case.x0, (case.data,))
        assert sol.success and case.error(sol.x) <= 5 * case.tol, case.description


def test_a_first_test_before_mixed_units_are_learned_does_not_stall_the_run():
    for seed in (503, 659, 663):
        case = generated.draw(seed, (1000,))
        sol = ag.minimize(generated.objective, case.x0, (case.data,))
        assert sol.success and case.error(sol.x) <= 5 * case.tol, case.description
        assert sol.num_hvps < 3000


def test_a_barrier_close_to_a_faint_entry_is_not_taken_for_noise(float32):
    case = generated.draw(400, (1000,))
    sol = ag.minimize(generated.objective, case.x0, (case.data,))
    assert sol.success and case.error(sol.x) <= case.tol


def test_newton_steps_follow_each_other_only_as_often_as_the_proved_rate_allows():
    sol = ag.minimize(lambda x: jnp.sum(x**40), np.ones(2), tol=1e-6, history=True)
    kinds = np.asarray(sol.history.kind[: sol.num_steps + 1])
    is_newton = kinds == ag.Step.NEWTON
    following = np.cumsum(np.r_[False, False, is_newton[2:] & is_newton[:-2]])
    others = np.arange(len(kinds)) - 2 * following
    assert 60 <= np.max(following - others) <= 64


@pytest.mark.parametrize(
    ("seed", "tol"),
    [
        (200039, 1e-3),  # a slope without curvature
        *((seed, None) for seed in (657, 953, 100396, 100583, 100598)),  # weak, in small units
        *((seed, tol) for seed in (200158, 200172) for tol in (None, 0.01)),  # weak and mixed
        *((seed, None) for seed in (404, 636, 850, 200764, 200834)),  # beyond float32
        *((seed, None) for seed in (320516, 321086)),  # the probe alone misjudges them
    ],
)
def test_generated_problems_that_invite_a_false_success(seed, tol):
    case = generated.draw(seed)
    sol = ag.minimize(generated.objective, case.x0, (case.data,), tol=tol or case.tol)
    assert sol.success or not case.resolvable
    if not sol.success:
        assert sol.error > case.tol
    elif sol.unique or case.coupling < 1e9:  # beyond that, float32 can take a slope for noise
        assert case.error(sol.x) <= 10 * (tol or case.tol)


@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_least_squares_with_no_unique_or_no_nonzero_answer(size, dtype):
    def solve(X, y, x0):
        return ag.minimize(
            objectives.least_squares, x0.astype(dtype), (X.astype(dtype), y.astype(dtype))
        )

    X, y = regression(3 * size, size)
    unexplained = y - X @ np.linalg.lstsq(X, y)[0]
    for x0 in (np.zeros(size), np.ones(size)):
        sol = solve(X, unexplained, x0)
        assert sol.success and abs(sol.x).max() < 100 * np.finfo(dtype).eps

    X[:, 0] = X[:, 1] + X[:, 2]
    sol = solve(X, y, np.zeros(size))
    assert sol.success and solve(X, y, np.asarray(sol.x)).success
    np.testing.assert_allclose(X @ sol.x, X @ np.linalg.lstsq(X, y)[0], atol=1e-2)


def test_a_loose_tol_is_not_fooled_by_a_hidden_weak_direction():
    for size in (20, 1000):
        normal = np.random.default_rng(0).normal(size=size)
        normal /= np.linalg.norm(normal)

        def fun(x, normal):
            along = normal @ (x - 1)
            return jnp.sum((x - 1 - along * normal) ** 2) + 1e-9 * along**2

        sol = ag.minimize(fun, 5 * normal, (normal,), tol=1e-3)
        assert sol.success and abs(sol.x - 1).max() < 1e-2


@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("metric", ["auto", None])
def test_a_short_newton_step_is_not_trusted_where_the_curvature_collapses(size, metric):
    def cliff_or_wall(x, which):
        terms = [lambda x: jnp.cosh(x - 1e8), lambda x: x - jnp.log(x - 1)]
        return jnp.sum(jax.lax.switch(which, terms, x))

    for which, (start, answer) in enumerate([(1e8 + 300, 1e8), (1 + 1e-9, 2)]):
        sol = ag.minimize(cliff_or_wall, np.full(size, start), (np.int32(which),), metric=metric)
        assert sol.success and sol.num_steps > 5
        np.testing.assert_allclose(sol.x, answer, rtol=1e-6)


@pytest.mark.parametrize("size", [1, 300])
def test_a_faint_barrier_is_not_masked_by_a_stronger_term(size):
    fun = lambda p: jnp.sum((p[1:] - 3) ** 2) + 1e-12 * (p[0] - jnp.log(p[0] - 1))
    sol = ag.minimize(fun, np.r_[1 + 1e-9, np.full(size, 3.000001)])
    assert sol.success
    np.testing.assert_allclose(sol.x, np.r_[2, np.full(size, 3)], rtol=1e-5)


@pytest.mark.parametrize("size", [5, 300])
def test_nor_is_one_that_is_spread_over_the_unknowns(size):
    def fun(x, normal):
        room = normal @ (x - 3)
        return jnp.sum((x - 3 - room * normal) ** 2) + 1e-12 * (room - jnp.log(room))

    for seed in range(5):
        normal, across = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, 2)))[0].T
        sol = ag.minimize(fun, 3 + 1e-9 * normal + 1e-6 * across, (normal,))
        assert sol.success
        np.testing.assert_allclose(sol.x, 3 + normal, rtol=1e-5)


def test_a_long_exponential_is_not_taken_for_a_tail():
    assert ag.minimize(lambda x: jnp.sum(jnp.cosh(x - 1)), np.full(300, 700.0)).success
    for case in map(generated.draw, (505, 134, 320152)):
        sol = ag.minimize(generated.objective, case.x0, (case.data,), max_steps=1500)
        assert sol.status in (S.MAX_STEPS, S.STALLED) or case.error(sol.x) < 10 * case.tol


def test_a_stalled_run_says_how_good_x_is(float32):
    X, y = regression(300, 5)
    sol = ag.minimize(objectives.least_squares, np.zeros(5), (X, y), tol=1e-12)
    error = abs(sol.x - np.linalg.lstsq(X, y)[0]).max() / abs(sol.x).max()
    assert sol.status == S.STALLED and sol.unique and error / 100 < sol.error < 1e-6
    assert f"error: {sol.error}" in repr(sol) and f"num_hvps: {sol.num_hvps}" in repr(sol)
