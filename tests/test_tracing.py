"""`minimize` sees what a direct call would see, and compiles only for a new program."""

import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import accgraal_jax as ag
from accgraal_jax._src.inputs.tracing import trace
from examples.benchmarks import objectives
from tests.common import regression

COMPILES = []
jax.monitoring.register_event_duration_secs_listener(
    lambda name, _, **__: COMPILES.append(name) if "backend_compile" in name else None
)


@pytest.mark.parametrize(
    ("source", "wrap"),
    [
        ("lambda x: (x - c) ** 2", int),
        ("lambda x: (x - c['at']) ** 2", lambda c: {"at": c}),
        ("lambda x: (x - c.to_numpy().mean()) ** 2", lambda c: pd.Series([c, c])),
        ("lambda x: sum((leaf - c) ** 2 for leaf in jax.tree.leaves(x))", float),
        ("lambda x: (lambda: (x - c) ** 2)()", float),
        ("partial(lambda p, x: (x - c) ** p, 2)", np.float64),
        ("lambda x: jax.lax.scan(lambda s, _: (s + (x - c) ** 2, None), 0.0, length=2)[0]", float),
    ],
)
def test_a_rebound_name_is_seen(source, wrap):
    scope = {"jax": jax, "partial": functools.partial}
    fun = eval(source, scope)
    for centre in (1, 2):
        scope["c"] = wrap(centre)
        assert ag.minimize(fun, 0.0).x == pytest.approx(centre)


def test_an_object_changed_in_place_is_seen_by_sweep_and_by_a_prox():
    model = types.SimpleNamespace(y=np.ones(3), cap=0.0)
    fun = lambda x, shift, model: jnp.sum((x - model.y - shift) ** 2)
    project = lambda x: jnp.minimum(x, model.cap)
    for target, model.cap in ((1.0, 1.5), (2.0, 2.25)):
        model.y[:] = target
        sols = ag.sweep(fun, np.zeros(3), (np.array([0.0, 1]), model), prox=project)
        np.testing.assert_allclose(sols.x[:, 0], [target, model.cap])


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.jit])
def test_new_closures_compile_once_and_are_not_kept_alive(wrap):
    def fit(seed, penalty):
        X, y = regression(30, 3, seed)
        fun = lambda w: objectives.logistic(w, X, np.sign(y), penalty) + jax.nn.relu(w[0]) ** 2
        sol = ag.minimize(wrap(fun), np.zeros(3))
        count = len(COMPILES)
        assert sol.success and abs(jax.grad(fun)(sol.x)).max() < 1e-6
        return weakref.ref(X), count

    first = fit(0, 0.1)[0]
    for seed, penalty in ((1, 0.2), (2, 1.0)):
        before = len(COMPILES)
        data, after = fit(seed, penalty)
        assert after == before
    gc.collect()
    assert first() is None and data() is None


def test_traces_differ_by_their_callbacks_and_derivative_rules():
    def with_jvp(slope):
        fun = jax.custom_jvp(jnp.sin)
        fun.defjvps(lambda dot, _, x: slope * dot)
        return fun

    def with_vjp(slope):
        fun = jax.custom_vjp(jnp.sin)
        fun.defvjp(lambda x: (jnp.sin(x), None), lambda _, dot: (slope * dot,))
        return fun

    def with_inner_rule(slope):  # which only second derivatives meet
        fun = jax.custom_jvp(jnp.sin)
        fun.defjvps(lambda dot, _, x: with_jvp(slope)(x) * dot)
        return fun

    def with_callback(slope):
        return lambda x: jax.pure_callback(lambda x: slope * x, x, x)

    program = lambda fun: trace(fun, np.ones(2)).program
    for make in (with_jvp, with_vjp, with_inner_rule, with_callback):
        assert program(make(1.0)) != program(make(2.0))
        assert make is with_callback or program(make(2.0)) == program(make(2.0))


def test_no_tracer_leaks():
    solve = lambda c: (
        ag.minimize(lambda x: jnp.cosh(x - c), 0.0, prox=lambda x: x.clip(max=2 * c)).x
    )
    with jax.checking_leaks():
        assert jax.jit(jax.grad(solve))(1.0) == pytest.approx(1)


def test_every_product_lowers_at_full_precision_for_gpu_and_tpu(float32):
    A = np.eye(3, dtype="float32") + 1

    @jax.custom_vjp
    def with_vjp(x):
        return A @ x

    with_vjp.defvjp(lambda x: (jnp.dot(A, x), None), lambda _, dot: (jnp.dot(A.T, dot),))
    with_jvp = jax.custom_jvp(lambda x: jnp.dot(A, x))
    with_jvp.defjvps(lambda dot, _, x: jnp.dot(A, dot))

    def solve(c):
        fun = lambda x: jnp.sum((jnp.dot(A, x) + with_jvp(x) + with_vjp(x) - c) ** 2)
        return ag.minimize(fun, jnp.zeros(3), prox=lambda x: x - jnp.dot(A / 4, x)).x

    text = jax.export.export(jax.jit(solve), platforms=["cuda", "tpu"])(jnp.ones(3)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 10 and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("options", [{}, dict(bounds=(0, 1)), dict(equality=(np.ones((1, 3)), 1))])
def test_a_cpu_is_not_asked_for_full_precision(options):
    def solve(X):
        return ag.minimize(lambda w: jnp.sum(jnp.cosh(X @ w)), jnp.zeros(3), **options).x

    text = jax.export.export(jax.jit(solve), platforms=["cpu"])(jnp.ones((5, 3))).mlir_module()
    assert "stablehlo.dot_general" in text and "HIGHEST" not in text


def test_a_repeated_product_is_made_once():
    traced = trace(lambda w, X: jnp.sum(jnp.exp(X @ w) - X @ w), np.ones(2), np.ones((3, 2)))
    names = [op.equation.primitive.name for op in traced.program.operations]
    assert names == ["dot_general", "exp", "sub", "reduce_sum"]
    assert traced(np.ones(2), np.ones((3, 2))) == pytest.approx(3 * (np.exp(2) - 2))
