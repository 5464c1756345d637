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
from tests.common import CENTRE, train

SAVED = Path(__file__).parent / "data" / "0.1.0"
KINDS = {
    "dense": {},
    "limited_memory": dict(metric="limited_memory"),
    "paper": dict(variant="paper"),
}


def valley(x, centre):
    return jnp.sum(jnp.cosh(jnp.cumsum(x - centre)))


def solve(kind, steps, state=None, centre=CENTRE):
    return ag.minimize(valley, np.zeros(4), (centre,), max_steps=steps, state=state, **KINDS[kind])


def transformation_state():
    return train(ag.accgraal(), lambda x: valley(x, CENTRE), jnp.zeros(4), 5)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_run(kind):
    whole, first = solve(kind, 10_000), solve(kind, 5)
    rest = solve(kind, 10_000, first.state)
    assert first.status == ag.Status.MAX_STEPS and rest.success
    assert first.num_steps + rest.num_steps == whole.num_steps
    np.testing.assert_allclose(rest.x, whole.x, rtol=1e-12)

    moved = solve(kind, 10_000, whole.state, centre=-CENTRE)
    assert moved.success and solve(kind, 10_000, whole.state).success
    np.testing.assert_allclose(moved.x, -CENTRE, atol=1e-5)

    # States saved by release 0.1.0 must open and continue in every later release.
    from_flax = serialization.from_bytes(first.state, (SAVED / f"{kind}.msgpack").read_bytes())
    for saved in (from_flax, pickle.loads((SAVED / f"{kind}.pickle").read_bytes())):
        np.testing.assert_allclose(solve(kind, 10_000, saved).x, CENTRE, atol=1e-5)


def test_a_released_transformation_state_opens():
    state = transformation_state()
    saved = serialization.from_bytes(state, (SAVED / "transformation.msgpack").read_bytes())
    np.testing.assert_allclose(ag.best_params(saved), ag.best_params(state))


def test_a_state_is_safe_along_a_penalty_path():
    X, state = np.eye(4), None
    for strength in (3.5, 1.5, 0.2):
        sol = ag.minimize(
            lambda x: jnp.sum((X @ x - CENTRE) ** 2) / 2,
            np.zeros(4),
            prox=ag.prox.l1(strength),
            state=state,
        )
        state = sol.state
        np.testing.assert_allclose(
            sol.x, np.sign(CENTRE) * np.maximum(abs(CENTRE) - strength, 0), atol=1e-6
        )


def test_round_trips(tmp_path):
    state = {"solver": solve("dense", 5).state, "transformation": transformation_state()}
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
