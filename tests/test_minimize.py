"""`minimize` on real tables, under JAX's transformations, and with input as it comes."""

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from jax.experimental import sparse

import accgraal_jax as ag
from examples.benchmarks import objectives
from examples.benchmarks.problems import table
from tests.common import CENTRE, bowl, regression, rosenbrock


@pytest.mark.parametrize(("x64", "standard_errors"), [(True, 1e-3), (False, 0.05)])
@pytest.mark.parametrize("name", ["fair", "randhie", "cpunish"])
def test_raw_tables_agree_with_statsmodels(name, x64, standard_errors):
    X, y = table(name)
    if name == "fair":
        fun, args = objectives.logistic, (X, np.where(y > 0, 1, -1), 0.0)
        expected = sm.Logit(y > 0, X).fit(disp=False)
    else:
        fun, args = objectives.poisson, (X, y, 1.0)
        expected = sm.GLM(y, X, family=sm.families.Poisson()).fit(tol=1e-12)
    with jax.enable_x64(x64):
        sol = ag.minimize(fun, np.zeros(X.shape[1]), args)
    assert (
        sol.success
        and np.max(abs(np.asarray(sol.x) - expected.params) / expected.bse) < standard_errors
    )


@pytest.mark.parametrize(("variant", "per_step"), [("one_call", 1), ("paper", 2)])
def test_evaluations_per_step(variant, per_step):
    calls = []

    def fun(x):
        jax.debug.callback(lambda: calls.append(None))
        return jnp.sum(jnp.cosh(x - CENTRE))

    sol = ag.minimize(fun, np.zeros(4), variant=variant)
    jax.effects_barrier()
    assert sol.success and len(calls) == sol.num_evals
    assert sol.num_evals <= per_step * (sol.num_steps + 1) + 1  # a test evaluates both of its ends


def test_vmap_gives_each_lane_its_own_status():
    centres = np.stack([CENTRE, 2 * CENTRE, [1, np.nan, 3, 0], -CENTRE])
    solve = lambda x0, centre, steps, tol: ag.minimize(
        bowl, x0, (centre,), max_steps=steps, tol=tol
    )
    sols = jax.jit(jax.vmap(solve))(np.eye(4), centres, np.array([99, 99, 99, 0]), np.full(4, 1e-6))
    S = ag.Status
    assert sols.status.tolist() == [S.SUCCESS, S.SUCCESS, S.BAD_START, S.MAX_STEPS]
    np.testing.assert_allclose(sols.x, [*centres[:2], *np.eye(4)[2:]])
    assert sols.num_steps[2] == 0 and "1 × BAD_START" in repr(sols)


@pytest.mark.parametrize(("size", "options"), [(30, {}), (300, dict(bounds=(0, 1)))])
def test_lowers_for_gpu_and_tpu_without_calls_to_the_host(float32, size, options):
    solve = jax.vmap(
        lambda c: ag.minimize(lambda x: jnp.sum(jnp.cosh(x - c)), jnp.zeros(size), **options)
    )
    exported = jax.export.export(jax.jit(solve), platforms=["cuda", "tpu"])(jnp.ones((2, size)))
    text = exported.mlir_module()
    assert "custom_call" not in text
    assert jax.export.deserialize(exported.serialize()).out_tree == exported.out_tree


def test_value_grad_and_aux_belong_to_x_even_when_cut_short():
    fun = lambda x: (rosenbrock(x), {"twice": 2 * x, "name": "text"})
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for steps in (7, 1000):
            sol = ag.minimize(fun, [-1.2, 1], has_aux=True, max_steps=steps)
            np.testing.assert_allclose(sol.value, rosenbrock(sol.x), atol=1e-20)
            np.testing.assert_allclose(sol.grad, jax.grad(rosenbrock)(sol.x), atol=1e-12)
            np.testing.assert_array_equal(sol.aux["twice"], 2 * sol.x)
    assert sol.success and sol.aux["name"] == "text" and "SUCCESS" in repr(sol)
    np.testing.assert_allclose(sol.x, 1, atol=1e-6)


def test_gtol_history_progress_and_plot(capsys):
    sol = ag.minimize(rosenbrock, [-1.2, 1], gtol=1e-2, history=True, progress=True, max_steps=200)
    jax.effects_barrier()
    assert sol.status == ag.Status.SMALL_GRADIENT and sol.success
    assert f"{sol.num_steps}step" in capsys.readouterr().err
    values = sol.history.value[: sol.num_steps + 1]
    assert (
        values[0] == pytest.approx(24.2)
        and values[-1] == sol.value
        and np.all(np.diff(values) <= 0)
    )
    assert sol.history.grad_norm[sol.num_steps] <= 1e-2 and np.isnan(
        sol.history.value[sol.num_steps + 1]
    )
    batch = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), sol)
    figure = ag.plot({"_costs $1 or $2": sol, "batch": batch})
    figure.canvas.draw()
    assert [len(axis.lines) for axis in figure.axes] == [3, 3, 3]
    assert figure.axes[1].get_legend().get_texts()[0].get_text() == "_costs $1 or $2"
    with pytest.raises(ValueError, match="history=True"):
        ag.plot(sol.replace(history=None))


def test_history_names_each_kind_of_step():
    def kinds(**options):
        sol = ag.minimize(rosenbrock, [-1.2, 1], history=True, **options)
        return {ag.Step(kind).name for kind in sol.history.kind[1 : sol.num_steps + 1]}

    assert kinds() == {"QUASI_NEWTON", "HESSIAN", "NEWTON"}
    assert kinds(gtol=1e-6) == {"QUASI_NEWTON", "HESSIAN"}
    assert kinds(gtol=1e-6, metric=None) == {"ACCELERATED"}


def test_gtol_alone_makes_no_pass_over_host_data_beyond_its_steps():
    (X, y), passes = regression(200, 20), []

    def on_host(w):
        passes.append(None)
        w = np.asarray(w)  # JAX's own arithmetic can deadlock in a callback
        return np.mean((X @ w - y) ** 2) / 2, X.T @ (X @ w - y) / 200

    call = lambda w: jax.pure_callback(on_host, (w[0], w), w)
    fun = jax.custom_vjp(lambda w: call(w)[0])
    fun.defvjp(call, lambda grad, scale: (scale * grad,))
    sol = ag.minimize(fun, np.zeros(20), gtol=1e-6)
    assert sol.status == ag.Status.SMALL_GRADIENT and sol.num_hvps == 0 and sol.error == np.inf
    assert len(passes) == sol.num_evals < 30


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ma.masked_equal([1.0, -999.0], -999.0), "masked entries"),
        (np.array([3_000_000_000]), "range of int32"),
        ([1, 3_000_000_000], "range of int32"),
        (np.array([1e300, 1]), "range of float32"),
        (np.array([1e-60, 0]), "range of float32"),
        (1e300, "range of float32"),
        (pd.Series(["007"], dtype=object), "holds text"),
    ],
)
def test_data_that_would_be_misread_is_refused(float32, data, message):
    with pytest.raises((TypeError, ValueError), match=rf"args\[0\].*{message}"):
        ag.minimize(lambda x, d: jnp.sum((x - d) ** 2), 0.0, (data,))


def test_a_nan_gradient_at_the_start_names_its_usual_cause():
    sol = ag.minimize(lambda x: jnp.linalg.norm(x) ** 2 + x[0], np.zeros(2))
    assert sol.status == ag.Status.BAD_START and "norm or sqrt at zero" in sol.message


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        ag.plot([])


def test_lists_pandas_and_integer_starts_match_clean_input():
    X, y = regression(20, 2)
    expected = np.linalg.lstsq(X, y)[0]
    for x0, args in [
        ([0, 0], (pd.DataFrame(X), pd.Series(y))),
        (np.zeros(2, int), (X.tolist(), list(y))),
    ]:
        np.testing.assert_allclose(ag.minimize(objectives.least_squares, x0, args).x, expected)


def test_mixed_leaves_keep_their_structure_and_dtypes():
    x0 = dict(
        half=jnp.zeros(2, "bfloat16"),
        z=jnp.zeros(2, "complex64"),
        b=0,
        empty=jnp.zeros(0, "float32"),
        none=None,
    )

    def fun(p, target, power):  # float64 data, and an integer that must stay one
        return sum(jnp.sum(abs(p[k] - t) ** power) for k, t in target.items()) * len(range(power))

    target = dict(half=np.array([1.0, 2]), z=np.array([1j, 2 - 1j]), b=3.0)
    sol = ag.minimize(fun, x0, (target, 2))
    assert sol.success and sol.x["none"] is None and sol.x["empty"].shape == (0,)
    assert (sol.x["half"].dtype, sol.x["z"].dtype) == ("bfloat16", "complex64")
    for name, expected in target.items():
        np.testing.assert_allclose(np.asarray(sol.x[name], complex), expected, atol=1e-3)


def test_equinox_and_flax_modules():
    X, y = regression(40, 3)
    expected = np.linalg.lstsq(np.c_[X, np.ones(40)], y)[0]

    class Model(equinox.Module):
        net: equinox.nn.MLP
        calls: jax.Array

    model = Model(equinox.nn.MLP(3, "scalar", 0, 0, key=jax.random.key(0)), jnp.asarray(7))
    sol = ag.minimize(lambda m: jnp.mean((jax.vmap(m.net)(X) - y) ** 2), model)
    assert sol.x.calls == 7 and sol.x.net.activation is model.net.activation
    np.testing.assert_allclose(sol.x.net.layers[0].weight[0], expected[:3], atol=1e-6)

    layer = flax.linen.Dense(1)
    sol = ag.minimize(
        lambda p: jnp.mean((layer.apply(p, X)[:, 0] - y) ** 2), layer.init(jax.random.key(0), X)
    )
    np.testing.assert_allclose(sol.x["params"]["kernel"][:, 0], expected[:3], atol=1e-3)


@pytest.mark.parametrize(
    "form", [sparse.BCOO.fromdense, scipy.sparse.csr_matrix, scipy.sparse.csc_array]
)
def test_sparse_data(form):
    X, y = regression(60, 5)
    X, expected = X.astype(int), np.linalg.lstsq(X.astype(int), y)[0]
    sol = ag.minimize(objectives.least_squares, np.zeros(5), (form(X), y))
    np.testing.assert_allclose(sol.x, expected)
    for solve in (ag.sweep, ag.path):
        args = form(X), np.stack([y, 2 * y])
        sols = solve(objectives.least_squares, np.zeros(5), args, in_axes=(None, (None, 0)))
        np.testing.assert_allclose(sols.x, [expected, 2 * expected])


@pytest.mark.parametrize(("size", "on_host"), [(3, False), (3, True), (300, True)])
def test_objectives_with_only_a_reverse_rule(size, on_host):
    @jax.custom_vjp
    def fun(x):
        return jnp.sum(jnp.cosh(x - 2))

    def backward(x, scale):
        return (scale * (jax.pure_callback(np.sinh, x, x - 2) if on_host else jnp.sinh(x - 2)),)

    fun.defvjp(lambda x: (fun(x), x), backward)
    sol = ag.minimize(fun, np.linspace(0, 1, size))
    assert sol.success
    np.testing.assert_allclose(sol.x, 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("fun", "x0", "options", "message"),
    [
        (lambda x: x, [0.0, 0], {}, "real floating-point scalar"),
        (lambda x: (x @ x, 1), [0.0, 0], {}, "has_aux=True"),
        (jnp.sum, [0.0], dict(has_aux=True), r"pair \(value, aux\)"),
        (jnp.sum, {"flag": True}, {}, "no unknowns"),
        (jnp.sum, [[0.0], [1, 2]], {}, "x0 is not an array of numbers"),
        (jnp.sum, [0.0], dict(args=(pd.Series(["a"]),)), r"args\[0\] is not an array of numbers"),
        (jnp.sum, [0.0], dict(tol=-1.0), "tol must be"),
        (jnp.sum, [0.0], dict(metric="newton"), "Unknown metric"),
        (jnp.sum, np.zeros(10**5), dict(metric="dense"), "limited to 4096"),
        (jnp.sum, [0.0], dict(history=True, max_steps=10**9), "at most 10,000,000"),
        (jnp.sum, [0.0], dict(state="saved"), "state does not fit"),
    ],
)
def test_bad_input_names_the_cause(fun, x0, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ag.minimize(fun, x0, **options)
