"""Both variants against the transcription, the certificates and the proved rates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accgraal_jax as ag
from accgraal_jax._src import transform
from accgraal_jax._src.method import epoch, one_call, quasi_newton
from accgraal_jax._src.method.constants import paper_constants
from examples.benchmarks import composite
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


# name: the options, the prox and the penalty
PENALTIES = {
    "none": ({}, lambda v, _: v, lambda _: 0.0),
    "l1": (
        dict(prox=ag.prox.l1(0.05)),
        lambda v, t: jnp.sign(v) * jnp.maximum(abs(v) - 0.05 * t, 0),
        lambda x: 0.05 * jnp.sum(abs(x)),
    ),
    "simplex": (
        dict(prox=optax.projections.projection_simplex),
        lambda v, _: optax.projections.projection_simplex(v),
        lambda _: 0.0,
    ),
}


def minimiser(fun, L, x0, prox):
    """By FISTA with a known L."""

    def step(k, carry):
        x, y = carry
        new = prox(y - jax.grad(fun)(y) / L, 1 / L)
        return new, new + (k % 2000) / (k % 2000 + 3) * (new - x)

    return jax.lax.fori_loop(0, 20_000, step, (x0, x0))[0]


def oracle_of(fun):
    compiled = jax.jit(jax.value_and_grad(fun))
    return lambda x: tuple(map(np.asarray, compiled(x)))


@pytest.mark.parametrize("seed", [0, 1])
def test_the_papers_queries_match_the_transcription(seed):
    fun, _, x0 = random_convex(seed)
    opt = ag.accgraal(variant="paper", initial_step=1e-3)
    *_, found = train(opt, fun, x0, 40, record=lambda params, _: params)
    expected = list(reference.paper_queries(oracle_of(fun), x0, 1e-3, 40))
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(("seed", "eta"), [(0, 1e-3), (1, 1e-6), (1, 30.0)])
def test_one_call_queries_match_the_transcription_and_are_prox_points(penalty, seed, eta):
    (fun, _, x0), (options, prox, h) = random_convex(seed), PENALTIES[penalty]
    x0 = np.asarray(prox(x0, 1.0))
    opt = ag.accgraal(initial_step=eta, restart=False, **options)
    *_, found = train(opt, fun, x0, 25, record=lambda params, _: params)
    expected = np.array(list(reference.one_call_queries(oracle_of(fun), x0, eta, 25, 0.7, prox, h)))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(found == 0, expected == 0)


def test_a_step_calls_the_prox_once():
    calls = []

    def project(x):
        jax.debug.callback(lambda _: calls.append(None), x)
        return jnp.maximum(x, 0)

    train(ag.accgraal(prox=project), bowl, jnp.ones(4), 20)
    jax.effects_barrier()
    assert len(calls) == 20 + 1  # and once to see that the start is feasible


def one_call_run(problem, penalty, eta_L, steps=300, **more):
    """Φ, H and the gap at each step, with the start's ½‖x₀ - z‖²."""
    (fun, L, x0), (options, prox, h) = PROBLEMS[problem], PENALTIES[penalty]
    x0 = prox(jnp.asarray(x0), 1.0)
    z = minimiser(fun, L, x0, prox)

    def record(_, state):
        x_bar, (x, H) = ag.best_params(state), (state.method.epoch.x, state.method.epoch.H)
        gap = fun(x_bar) + h(x_bar) - fun(z) - h(z)
        return jnp.sum((jnp.where(H > 0, x, x_bar) - z) ** 2) / 2 + H * gap, H, gap

    opt = ag.accgraal(**dict(initial_step=eta_L / L, restart=False) | options | more)
    return *train(opt, fun, x0, steps, record=record)[2], np.sum((x0 - z) ** 2) / 2


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("problem", range(len(PROBLEMS)))
def test_one_call_certificate_and_growth_bound(problem, penalty):
    """docs/proofs.md: Φ never rises, and √H ≥ (k - k₀)/(32√(qL)) for γ ≥ ½."""
    eta_L, L, q = [1e-9, 1e-3, 1, 1e4][problem], PROBLEMS[problem][1], 1 + epoch.GAMMA
    phi, H, gap, start = one_call_run(problem, penalty, eta_L)
    exact = np.cumprod(gap > 1e-11).astype(bool)  # the proofs do not allow for rounding
    assert exact.sum() > 5 and phi[0] == pytest.approx(start)
    assert np.all(np.diff(phi[exact]) <= 1e-9 * start)
    k0 = 1 + max(0, np.ceil(np.log2(eta_L))) + max(0, np.ceil(-np.log(4 * q * eta_L) / np.log(1.5)))
    assert np.all((np.sqrt(H) >= (np.arange(300) - k0) / (32 * np.sqrt(q * L)))[exact])


@pytest.mark.parametrize("penalty", PENALTIES)
def test_too_large_a_weight_breaks_the_certificate(penalty, monkeypatch):
    right = epoch.weight
    monkeypatch.setattr(epoch, "weight", lambda *args: 3 * right(*args))
    phi, _, _, start = one_call_run(1, penalty, 0.1, steps=60)
    assert np.diff(phi).max() > 1e-4 * start


def papers_certificate(fun, L, x0, eta):
    """Its left side over its right side, at each iteration."""
    z = minimiser(fun, L, x0, lambda v, _: v)
    left = lambda _, s: jnp.sum((s.x - z) ** 2) / 2 + s.H * (fun(ag.best_params(s)) - fun(z))
    right = np.sum((x0 - z) ** 2) / 2 + 0.8 * eta**2 * np.sum(jax.grad(fun)(x0) ** 2)
    return (
        train(ag.accgraal(variant="paper", initial_step=eta), fun, x0, 300, record=left)[2] / right
    )


@pytest.mark.parametrize("problem", range(len(PROBLEMS)))
def test_the_papers_certificate_holds_at_every_iteration(problem):
    eta = [1e-6, 1, 3, 1e-2][problem] / PROBLEMS[problem][1]
    assert np.all(papers_certificate(*PROBLEMS[problem], eta) <= 1 + 1e-9)


def test_a_wrong_constant_breaks_the_papers_certificate(monkeypatch):
    wrong = paper_constants()._replace(nu=5.0)
    monkeypatch.setattr(transform, "paper_constants", lambda *_: wrong)
    assert np.max(papers_certificate(*PROBLEMS[0], 0.1)) > 1.1


@pytest.mark.parametrize(("variant", "growth"), [("paper", 1.1), ("one_call", 1.7)])
def test_a_tiny_first_step_costs_only_its_logarithm(variant, growth):
    def run(eta):
        def record(_, state):
            return (state if variant == "paper" else state.method.epoch).eta, bowl(
                ag.best_params(state)
            )

        opt = ag.accgraal(variant=variant, initial_step=eta, restart=False)
        return train(opt, bowl, jnp.zeros(4), 600, record=record)[2]

    etas, values = jax.vmap(run)(jnp.array([1e-10, 1e-7, 1e-4]))
    np.testing.assert_allclose(etas[0, 1:30] / etas[0, :29], growth)
    costs = np.argmax(values < 1e-2 * bowl(jnp.zeros(4)), axis=1)
    np.testing.assert_allclose(-np.diff(costs), np.log(1000) / np.log(growth), rtol=0.15)


def test_restarts_keep_the_value_monotone_and_give_a_linear_rate():
    fun = lambda x: worst_case(x) - worst_case(WORST_ANSWER)
    record = lambda _, state: fun(ag.best_params(state))
    gaps = train(ag.accgraal(), fun, np.zeros(N), 1200, record=record)[2]
    assert np.all(np.diff(gaps) <= 1e-16) and gaps[-1] < 1e-13


@pytest.mark.parametrize("fun", [worst_case, lambda x: jnp.sum(abs(x - 1) ** 1.01)])
def test_each_restart_is_paid_for_by_a_halved_residual(fun):
    """The count behind the bound across restarts."""
    record = lambda _, state: (state.method.epoch.H, state.method.residual)
    H, residuals = train(ag.accgraal(), fun, np.zeros(N), 600, record=record)[2]
    restarts = np.sum((H[1:] == 0) & (H[:-1] > 0))
    assert 0 < restarts <= np.log2(residuals[0] / max(residuals.min(), 1e-300))


@pytest.mark.parametrize("options", [{}, dict(bounds=(0, 0.9))])
def test_the_default_solver_keeps_the_accelerated_rate_with_a_useless_metric(options, monkeypatch):
    """Quasi-Newton steps go nowhere, and by `gtol` there are no Newton steps to help."""
    size, steps = 1000, 4000
    answer = 1 - np.arange(1, size + 1) / (size + 1)
    if options:
        answer = 0.9 * answer / answer[0]

    def nowhere(best, *_):
        return [best.x[0] + 1.0 * (best.x[0] < 0.5) / 3], quasi_newton.Move(
            norm=jnp.ones(()), decrement=jnp.ones(())
        )

    monkeypatch.setattr(one_call.quasi_newton, "query", nowhere)
    fun = lambda x: (jnp.sum(jnp.diff(x, prepend=0, append=0) ** 2) / 2 - x[0]) / 4
    sol = ag.minimize(fun, np.zeros(size), gtol=0, max_steps=steps, history=True, **options)
    k = np.arange(sol.num_steps + 1)
    gaps, kinds = sol.history.value[k] - fun(answer), sol.history.kind[k]
    assert np.mean(kinds == ag.Step.ACCELERATED) > 0.15
    assert np.all(gaps[200:] <= 400 * answer @ answer / k[200:] ** 2)
    descent = lambda _, x: (x - jax.grad(fun)(x)).clip(*options.get("bounds", (None, None)))
    assert gaps[-1] < (fun(jax.lax.fori_loop(0, steps, descent, jnp.zeros(size))) - fun(answer)) / 5


def test_fewer_evaluations_than_fista_on_composite_problems():
    costs = [composite.evaluations(p, *composite.task_of(p), 3000) for p in composite.composites()]
    ours, fista = np.exp(np.log(costs).mean(axis=0))
    assert 1.4 * ours <= fista < np.inf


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
