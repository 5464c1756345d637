"""Resuming a run, and saving its state."""

import pickle
from pathlib import Path

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from flax import serialization

import accgraal_jax as ag
from examples.benchmarks import objectives
from tests.common import CENTRE, regression, train

SAVED = Path(__file__).parent / "data"
KINDS = {
    "dense": {},
    "limited_memory": dict(metric="limited_memory"),
    "paper": dict(variant="paper"),
    "no_metric": dict(metric=None),
}
TRANSFORMATIONS = {
    "transformation": {},
    "transformation_dense": dict(metric="dense"),
    "transformation_l1": dict(prox=ag.prox.l1(0.1)),
    "transformation_paper": dict(variant="paper"),
}


def valley(x, centre=CENTRE):
    return jnp.sum(jnp.cosh(jnp.cumsum(x - centre)))


def solve(kind, steps, state=None, centre=CENTRE, **more):
    return ag.minimize(
        valley, np.zeros(4), (centre,), max_steps=steps, state=state, **KINDS[kind], **more
    )


def opened(kind, target):
    """Each release's saved state in each form, with the point and metric that its bytes hold."""
    for path in sorted(SAVED.glob(f"*/{kind}.msgpack")):
        raw = serialization.msgpack_restore(path.read_bytes())
        raw = raw.get("method", raw)
        expected = raw.get("best", raw.get("bar"))["x"], raw.get("metric")
        yield serialization.from_bytes(target, path.read_bytes()), *expected
        if (pickled := path.with_suffix(".pickle")).exists():
            yield pickle.loads(pickled.read_bytes()), *expected
        if (leaves := path.with_suffix(".eqx")).exists():
            layout = target if "version" in path.read_text("latin-1") else ag.saved.format_1(target)
            yield ag.saved.migrate(equinox.tree_deserialise_leaves(leaves, layout)), *expected


def assert_holds(method, x, metric):
    found = serialization.to_state_dict((method.best.x, method.metric))
    jax.tree.map(np.testing.assert_array_equal, found, {"0": x, "1": metric})
    assert np.all(jax.tree.leaves(x)[0] != 0)


def test_a_run_of_quasi_newton_steps_is_resumed_under_a_prox_that_takes_none():
    common = dict(x0=np.zeros(4), metric="diagonal", gtol=1e-6)
    state = ag.minimize(valley, max_steps=2, **common).state
    sol = ag.minimize(valley, state=state, prox=ag.prox.projection(jnp.minimum, 10.0), **common)
    assert sol.success
    np.testing.assert_allclose(sol.x, CENTRE, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_short_calls_continue_a_run_with_its_metric_and_momentum(kind):
    whole, sol, steps = solve(kind, 10_000, gtol=1e-7), solve(kind, 5, gtol=1e-7), 5
    while sol.status == ag.Status.MAX_STEPS:
        sol = solve(kind, 5, sol.state, gtol=1e-7)
        steps += sol.num_steps
        assert steps <= 1.5 * whole.num_steps + 10
    assert sol.success
    np.testing.assert_allclose(sol.x, CENTRE, atol=1e-5)

    moved = solve(kind, 10_000, whole.state, centre=-CENTRE)
    assert moved.success and solve(kind, 10_000, whole.state).success
    np.testing.assert_allclose(moved.x, -CENTRE, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_released_solver_states_open_whole_and_continue(kind):
    states = list(opened(kind, solve(kind, 0).state))
    assert len(states) >= 6
    for state, x, metric in states:
        assert state.version == 2
        assert_holds(state.method, x, metric)
        np.testing.assert_array_equal(solve(kind, 0, state).x, x["0"])
        np.testing.assert_allclose(solve(kind, 10_000, state).x, CENTRE, atol=1e-5)


@pytest.mark.parametrize("kind", TRANSFORMATIONS)
def test_released_transformation_states_open_whole_and_continue(kind):
    opt = ag.accgraal(**TRANSFORMATIONS[kind])
    expected = ag.minimize(valley, np.zeros(4), prox=TRANSFORMATIONS[kind].get("prox")).x

    def step(carry, _):
        value, grads = jax.value_and_grad(valley)(carry[0])
        updates, state = opt.update(grads, carry[1], carry[0], value=value, value_fn=valley)
        return (carry[0] + updates, state), valley(ag.best_params(state))

    states = list(opened(kind, opt.init(jnp.zeros(4))))
    assert len(states) >= 6
    for state, x, metric in states:
        np.testing.assert_array_equal(ag.best_params(state), x)
        if kind != "transformation_paper":
            assert_holds(state.method, x, metric)
        params = getattr(state, "x_tilde", x + 0.1)
        (_, state), values = jax.lax.scan(step, (params, state), length=3000)
        assert values[1] <= valley(x) or kind == "transformation_paper"
        np.testing.assert_allclose(ag.best_params(state), expected, atol=1e-5)


def test_a_whole_solution_of_format_1_opens():
    sol = pickle.loads((SAVED / "0.2.0" / "solution.pickle").read_bytes())
    assert "MAX_STEPS" in repr(sol) and sol.history.kind.shape == (6,)
    np.testing.assert_array_equal(solve("dense", 0, sol.state).x, sol.x)


def test_the_target_for_orbax_has_the_names_of_format_1():
    raw = serialization.msgpack_restore((SAVED / "0.2.0" / "dense.msgpack").read_bytes())
    names = lambda tree: [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    assert names(ag.saved.format_1(solve("dense", 0).state)) == names(raw)


def test_a_later_format_is_refused():
    later = pickle.dumps(solve("dense", 0).state.replace(version=jnp.int32(3)))
    with pytest.raises(ValueError, match="format 3"):
        pickle.loads(later)


def test_a_state_continues_after_the_data_gains_rows():
    X, y = regression(800, 300)
    state = ag.minimize(objectives.least_squares, np.zeros(300), (X[:400], y[:400])).state
    sol = ag.minimize(objectives.least_squares, np.zeros(300), (X, y), state=state)
    np.testing.assert_allclose(sol.x, np.linalg.lstsq(X, y)[0], atol=1e-5)


def test_a_state_is_safe_along_a_penalty_path():
    fun, state = lambda x: jnp.sum((x - CENTRE) ** 2) / 2, None
    for strength in (3.5, 1.5, 0.2):
        sol = ag.minimize(fun, np.zeros(4), prox=ag.prox.l1(strength), state=state)
        state, expected = sol.state, np.sign(CENTRE) * np.maximum(abs(CENTRE) - strength, 0)
        np.testing.assert_allclose(sol.x, expected, atol=1e-6)


def test_round_trips(tmp_path):
    transformation = train(ag.accgraal(), valley, jnp.zeros(4), 5)[1]
    state = {"solver": solve("dense", 5).state, "transformation": transformation}
    blank = jax.tree.map(jnp.zeros_like, state)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "orbax", blank)
    equinox.tree_serialise_leaves(tmp_path / "state.eqx", state)
    for restored in (
        from_orbax,
        pickle.loads(pickle.dumps(state)),
        serialization.from_bytes(blank, serialization.to_bytes(state)),
        equinox.tree_deserialise_leaves(tmp_path / "state.eqx", blank),
    ):
        jax.tree.map(np.testing.assert_array_equal, restored, state)
