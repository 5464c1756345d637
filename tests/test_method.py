"""Both variants against the transcription, the certificates and the proved rates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import accgraal_jax as ag
from accgraal_jax import transform
from accgraal_jax.method.constants import one_call_constants, paper_constants
from tests import reference
from tests.common import bowl, train

N = 40


def worst_case(x):
    """Nesterov's function, with L = 1."""
    return (jnp.sum(jnp.diff(x, prepend=0, append=0) ** 2) / 2 - x[0]) / 4


WORST_ANSWER = 1 - np.arange(1, N + 1) / (N + 1)


def random_convex(seed):
    """A function, its smoothness constant and a start."""
    rng = np.random.default_rng(seed)
    A, b = rng.normal(size=(60, N)) * rng.uniform(0.05, 1, N), rng.normal(size=60)
    outer = [jax.nn.logsumexp, lambda z: jnp.sum(jnp.logaddexp(z, -z)), lambda z: z @ z / 2][
        seed % 3
    ]
    return (
        lambda x: outer(A @ x - b) + 1e-3 * x @ x,
        np.linalg.norm(A, 2) ** 2 + 2e-3,
        rng.normal(size=N),
    )


PROBLEMS = [(worst_case, 1.0, np.zeros(N)), *map(random_convex, range(3))]


def minimiser(fun, x0):
    oracle = jax.jit(jax.value_and_grad(fun))
    return scipy.optimize.minimize(oracle, x0, jac=True, method="BFGS", tol=1e-9).x


@pytest.mark.parametrize("variant", ["paper", "one_call"])
@pytest.mark.parametrize("seed", [0, 1])
def test_query_points_match_the_transcription(variant, seed):
    fun, _, x0 = random_convex(seed)
    oracle = jax.jit(jax.value_and_grad(fun))
    queries = getattr(reference, f"{variant}_queries")
    expected = list(queries(lambda x: tuple(map(np.asarray, oracle(x))), x0, 1e-3, 40))
    opt = ag.accgraal(variant=variant, initial_step=1e-3, restart=False)
    *_, found = train(opt, fun, x0, 40, record=lambda params, _: params)
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


def certificate_excess(variant, fun, x0, eta, steps=300):
    """The certificate's left side over its right side, at each iteration."""
    z = minimiser(fun, x0)
    c = 0.3 if variant == "paper" else one_call_constants().p

    def left(_, state):
        x, H = (state.x, state.H) if variant == "paper" else (state.epoch.x, state.epoch.H)
        return jnp.sum((x - z) ** 2) / 2 + H * (fun(ag.best_params(state)) - fun(z))

    opt = ag.accgraal(variant=variant, initial_step=eta, restart=False)
    right = np.sum((x0 - z) ** 2) / 2 + (0.5 + c) * eta**2 * np.sum(jax.grad(fun)(x0) ** 2)
    return train(opt, fun, x0, steps, record=left)[2] / right


@pytest.mark.parametrize("variant", ["paper", "one_call"])
@pytest.mark.parametrize("problem", range(len(PROBLEMS)))
def test_certificate_holds_at_every_iteration(variant, problem):
    fun, L, x0 = PROBLEMS[problem]
    assert np.all(certificate_excess(variant, fun, x0, [1e-6, 1, 3, 1e-2][problem] / L) <= 1 + 1e-9)


@pytest.mark.parametrize("variant", ["paper", "one_call"])
def test_a_wrong_constant_breaks_the_certificate(variant, monkeypatch):
    wrong = paper_constants()._replace(nu=5.0), one_call_constants()._replace(kappa=30.0)
    monkeypatch.setattr(transform, "paper_constants", lambda *_: wrong[0])
    monkeypatch.setattr(transform, "one_call_constants", lambda *_: wrong[1])
    assert np.max(certificate_excess(variant, worst_case, np.zeros(N), 0.1)) > 1.1


@pytest.mark.parametrize("problem", range(len(PROBLEMS)))
def test_one_call_growth_bound(problem):
    """The bound of docs/proofs.md: √H_k ≥ (k - k₀)·√(cγ/2) / 4."""
    (fun, L, x0), (q, _, kappa, _) = PROBLEMS[problem], one_call_constants()
    c, eta = kappa / (q * L), [1e-9, 1e-3, 1, 30][problem] / L
    opt = ag.accgraal(initial_step=eta, restart=False)
    H = train(opt, fun, x0, 400, record=lambda _, state: state.epoch.H)[2]
    k0 = max(0, np.ceil(np.log(c / eta) / np.log(q)))
    assert np.all(np.sqrt(H) >= (np.arange(400) - k0) * np.sqrt(c * (q - 1) / 2) / 4)


@pytest.mark.parametrize(("variant", "growth"), [("paper", 1.1), ("one_call", 1.3)])
def test_a_tiny_first_step_costs_only_its_logarithm(variant, growth):
    def run(eta):
        def record(_, state):
            return (state if variant == "paper" else state.epoch).eta, bowl(ag.best_params(state))

        opt = ag.accgraal(variant=variant, initial_step=eta, restart=False)
        return train(opt, bowl, jnp.zeros(4), 600, record=record)[2]

    etas, values = jax.vmap(run)(jnp.array([1e-10, 1e-7, 1e-4]))
    np.testing.assert_allclose(etas[0, 1:50] / etas[0, :49], growth)
    costs = np.argmax(values < 1e-2 * bowl(jnp.zeros(4)), axis=1)
    np.testing.assert_allclose(-np.diff(costs), np.log(1000) / np.log(growth), rtol=0.15)


def test_restarts_keep_the_value_monotone_and_give_a_linear_rate():
    fun = lambda x: worst_case(x) - worst_case(WORST_ANSWER)
    record = lambda _, state: fun(ag.best_params(state))
    gaps = train(ag.accgraal(), fun, np.zeros(N), 1200, record=record)[2]
    assert np.all(np.diff(gaps) <= 1e-16) and gaps[-1] < 1e-13


@pytest.mark.parametrize("fun", [lambda x: jnp.sum(abs(x)), lambda x: jnp.sum(abs(x) ** 1.01)])
def test_the_watchdog_forces_a_halved_gradient_or_a_long_epoch(fun):
    """The count behind the bound across restarts, on functions that provoke restarts."""
    record = lambda _, state: (state.restarting, state.grad_length)
    restarting, sizes = train(ag.accgraal(), fun, np.array([0.3, -1]), 5000, record=record)[2]
    for window in (128, 256, 512, 1024):
        steps = int((2 + 2.25) * window)
        longest = np.diff(np.flatnonzero(restarting[:steps]), append=steps).max()
        assert sizes[:steps].min() <= sizes[0] / 4 or longest >= window // 8 - 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(variant="paper", gamma=0.2), "gamma ≤ 0.1"),
        (dict(variant="paper", theta=1.5), "1.618"),
        (dict(variant="paper", nu=0.01), "nu ≤ 0.00688"),
        (dict(gamma=-1), "gamma must be positive"),
        (dict(initial_step=0), "initial_step must be positive"),
        (dict(theta=3), "belong to variant='paper'"),
        (dict(variant="papr"), "Unknown variant"),
        (dict(metric="bfgs"), "Unknown metric"),
        (dict(metric="dense", restart=False), "needs restart=True"),
        (dict(variant="paper", metric="dense"), "takes no metric"),
    ],
)
def test_bad_options_are_refused_with_the_reason(options, message):
    with pytest.raises(ValueError, match=message):
        ag.accgraal(**options)
