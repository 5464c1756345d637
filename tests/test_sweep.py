"""Sweeps, and work spread over devices and processes."""

import os
import re
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import accgraal_jax as ag
from accgraal_jax._src.solver import lanes
from examples.benchmarks import objectives
from examples.benchmarks.problems import small_fits
from tests.common import CENTRE, STIFFNESS, bowl, regression


def largest_gather(compiled):
    """The most entries that any all-gather collects. One per device is a reduction."""
    shapes = re.findall(r"\[([\d,]+)\]\S* all-gather", compiled.as_text())
    return max((np.prod([int(n) for n in shape.split(",")]) for shape in shapes), default=0)


def cpu_mesh(axis_type):
    return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices("cpu"))


@pytest.mark.parametrize("devices", [1, 4])
def test_sweep_gives_the_answers_of_vmap(devices, capsys):
    problem = small_fits("logistic", 37, 20)
    problem.args[0][5] = np.nan
    solve = lambda *args: ag.minimize(problem.fun, problem.x0, args)
    expected = jax.vmap(solve, problem.axes)(*problem.args)
    sols = ag.sweep(
        problem.fun, problem.x0, problem.args, in_axes=(None, problem.axes),
        chunk_size=3, devices=jax.devices("cpu")[:devices], progress=True,
    )  # fmt: skip
    jax.effects_barrier()
    np.testing.assert_array_equal(sols.status, expected.status)
    np.testing.assert_allclose(sols.x, expected.x, atol=1e-5)
    assert np.sum(sols.success) == 36 and "37/37" in capsys.readouterr().err


def test_jit_and_vmap_take_the_same_chunks_on_one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setitem(lanes._CHUNK_ENTRIES, "cpu", 1000)
    centres = np.arange(92.0).reshape(23, 4)
    solve = jax.vmap(lambda c: ag.minimize(bowl, np.zeros(4), (c,), history=True, max_steps=20))
    sols = solve(centres)
    assert sols.success.all() and sols.history.value.shape == (23, 21)
    np.testing.assert_allclose(sols.x, centres, atol=1e-6)
    swept = jax.jit(lambda centres: ag.sweep(bowl, np.zeros(4), (centres,)))(centres)
    np.testing.assert_allclose(swept.x, centres, atol=1e-6)


def test_a_memory_map_is_read_chunk_by_chunk(tmp_path, float32, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    table = np.memmap(tmp_path / "table", np.float64, "w+", shape=(10_000, 1001))
    table[:] = np.arange(1, 1002)
    fun = lambda x, column: jnp.mean((x - column) ** 2)
    solve = lambda: ag.sweep(fun, 0.0, (table,), in_axes=(None, (-1,)), chunk_size=10)
    solve()
    tracemalloc.start()
    sols = solve()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sols.success.all() and peak < table.nbytes / 10
    np.testing.assert_allclose(sols.x, table[0], rtol=1e-3)


ENDLESS = """
import signal, threading
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
import accgraal_jax as ag

signal.signal(signal.SIGINT, signal.default_int_handler)
fun = lambda x, c: jnp.sum(jnp.diff(x, prepend=c, append=0) ** 2)
options = dict(gtol=0, metric=None)
centres, many = np.broadcast_to(np.float32(1), 10**5), np.zeros(10**6)
for solve in (
    lambda n: ag.sweep(fun, many[:999], (centres[:n],), max_steps=2000, chunk_size=2, **options),
    lambda n: ag.minimize(fun, many, (1.0,), max_steps=n, progress=True, **options),
):
    solve(16)
    threading.Timer(2, signal.raise_signal, [signal.SIGINT]).start()
    try:
        solve(10**9)
    except KeyboardInterrupt:
        print("stopped")
"""


def test_ctrl_c_stops_runs_that_would_take_hours():
    done = subprocess.run([sys.executable, "-c", ENDLESS], timeout=120, capture_output=True)
    assert done.stdout.split() == [b"stopped"] * 2, done.stderr


@pytest.mark.parametrize("form", ["one", "array", "all"])
def test_devices_in_any_form_with_committed_arguments(form):
    cpus = jax.devices("cpu")
    devices = {"one": cpus[2], "array": np.reshape(cpus, (2, 2)), "all": None}[form]
    centres = jax.device_put(np.arange(24.0).reshape(6, 4), cpus[1])
    sols = ag.sweep(bowl, np.zeros(4), (centres,), devices=devices)
    assert sols.x.sharding.device_set == ({cpus[2]} if form == "one" else set(cpus))
    np.testing.assert_allclose(sols.x, centres, atol=1e-6)


LOG_DETERMINANTS = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_enable_x64", True)
import accgraal_jax as ag

A = np.diag(np.linspace(1, 2, 24))
def fun(x, c):
    return c * x - jnp.linalg.slogdet(A + x * np.eye(24))[1] - jnp.linalg.slogdet(x * A)[1]

costs = np.linspace(20, 40, 64)
for sols in ag.sweep(fun, 1.0, (costs,)), jax.vmap(lambda c: ag.minimize(fun, 1.0, (c,)))(costs):
    slopes = costs - 24 / sols.x - np.sum(1 / (np.diag(A) + sols.x[:, None]), axis=1)
    assert sols.success.all() and abs(slopes).max() < 1e-4
"""


def test_batches_finish_when_the_objective_calls_lapack():
    assert subprocess.run([sys.executable, "-c", LOG_DETERMINANTS], timeout=300).returncode == 0


def test_a_gradient_keeps_the_memory_bound():
    X, y = regression(2000, 5)

    def memory(count):
        def total(penalties):
            args, axes = (X, np.sign(y), penalties), (None, (None, None, 0))
            return ag.sweep(objectives.logistic, np.zeros(5), args, in_axes=axes).x.sum()

        compiled = jax.jit(jax.grad(total)).lower(np.ones(count)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(40_000) < 100e6  # a row of scores for each lane would take 160 MB a device


def test_a_swept_lasso_path_can_be_differentiated():
    def total(strengths):
        sols = ag.sweep(
            bowl,
            np.zeros(4),
            prox=ag.prox.l1(strengths),
            in_axes=(None, None),
            prox_axes=0,
            chunk_size=2,
        )
        return jnp.sum(abs(sols.x))

    strengths = np.array([0.1, 2, 7, 20, 50])
    expected = -np.sum((strengths[:, None] < STIFFNESS * abs(CENTRE)) / STIFFNESS, axis=1)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(strengths), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("in_axes", "message"),
    [((0, (0,)), r"sizes \[3, 4\]"), ((None, None), "must exist"), ((None, (0, 0)), "prefix")],
)
def test_bad_axes_name_the_cause(in_axes, message):
    with pytest.raises(ValueError, match=message):
        ag.sweep(bowl, np.zeros((3, 4)), (np.zeros((4, 4)),), in_axes=in_axes)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_are_not_gathered(axis_type):
    with jax.set_mesh(cpu_mesh(axis_type)):
        centre = jax.device_put(np.linspace(1, 2, 40_000), P("d"))
        solve = (
            jax.jit(lambda c: ag.minimize(lambda x: jnp.sum(jnp.cosh(x - c)), 0 * c))
            .lower(centre)
            .compile()
        )
        sol = solve(centre)
    assert sol.success and sol.x.sharding.spec == P("d") and largest_gather(solve) <= 4
    np.testing.assert_allclose(sol.x, centre, rtol=1e-6)


def test_sharded_data_is_not_gathered():
    X, y = regression(400, 5)
    args = jax.device_put((X, y), NamedSharding(cpu_mesh(AxisType.Auto), P("d")))
    solve = (
        jax.jit(lambda *args: ag.minimize(objectives.least_squares, np.zeros(5), args).x)
        .lower(*args)
        .compile()
    )
    assert largest_gather(solve) <= 4
    np.testing.assert_allclose(solve(*args), np.linalg.lstsq(X, y)[0])


@pytest.mark.parametrize(
    ("way", "bounds"),
    [("shard_map", None), ("shard_map", (0, 99)), ("vmap", None), ("sweep", None)],
)
def test_a_sharded_batch(way, bounds):
    solve = jax.vmap(lambda centre: ag.minimize(bowl, np.zeros(4), (centre,), bounds=bounds).x)
    if way == "shard_map":
        solve = jax.shard_map(solve, in_specs=P("d"), out_specs=P("d"))
    elif way == "sweep":
        solve = lambda centres: ag.sweep(bowl, np.zeros(4), (centres,)).x
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        centres = jax.device_put(np.arange(32.0).reshape(8, 4), P("d"))
        np.testing.assert_allclose(jax.jit(solve)(centres), centres, atol=1e-6)


WORKER = """
import sys
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import accgraal_jax as ag

fun = lambda x, c: jnp.sum(jnp.cosh(x - c))
centres = np.linspace(1, 2, 600, dtype="float32")
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
sharded = jax.make_array_from_callback(centres.shape, sharding, lambda index: centres[index])
for sol in (ag.sweep(fun, 0.0, (centres,)), ag.minimize(fun, 0 * sharded, (sharded,))):
    (mine,) = sol.x.addressable_shards
    assert mine.data.shape == (300,)
    np.testing.assert_allclose(mine.data, centres[mine.index], rtol=1e-3)
"""


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, address, rank], env=environment)
        for rank in "01"
    ]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
