"""The transformation's contracts with optax and the libraries built on it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix
import pytest
from flax.training.train_state import TrainState

import accgraal_jax as ag
from tests.common import CENTRE, STIFFNESS, bowl, regression, rosenbrock, train

DECAYED = STIFFNESS * CENTRE / (STIFFNESS + 0.5)
CHAINS = {
    "alone": (lambda ours: ours, CENTRE),
    "clipped": (lambda ours: optax.chain(optax.clip_by_global_norm(1.0), ours), CENTRE),
    "decayed": (lambda ours: optax.chain(optax.add_decayed_weights(0.5), ours), DECAYED),
    "scaled": (lambda ours: optax.chain(ours, optax.scale(0.3)), CENTRE),
    "if finite": (lambda ours: optax.apply_if_finite(ours, 5), CENTRE),
    "multi steps": (lambda ours: optax.MultiSteps(ours, 2), CENTRE),
}


@pytest.mark.parametrize("mode", ["no value", "value", "paper"])
@pytest.mark.parametrize("chain", CHAINS)
def test_chains_reach_the_right_point(chain, mode):
    wrap, expected = CHAINS[chain]
    opt = wrap(ag.accgraal(variant="paper" if mode == "paper" else "one_call"))
    steps, tolerance = (20_000, 1e-3) if mode == "paper" else (1500, 1e-7)
    params, state, _ = train(opt, bowl, jnp.zeros(4), steps, with_value=mode != "no value")
    np.testing.assert_allclose([params, ag.best_params(state)], [expected] * 2, atol=tolerance)


@pytest.mark.parametrize("with_value", [False, True])
def test_partition_and_masked(with_value):
    fun = lambda p: bowl(p["a"]) + bowl(p["b"], -CENTRE) + jnp.sum((p["c"] - 1) ** 2)
    params = dict(a=jnp.zeros(4), b=jnp.zeros(4), c=jnp.zeros(2))
    parts = dict(a=ag.accgraal(), b=ag.accgraal(metric="dense"), c=optax.sgd(0.1))
    params, state, _ = train(
        optax.partition(parts, {k: k for k in parts}), fun, params, 500, with_value
    )
    best = ag.best_params(state)
    np.testing.assert_allclose([best["a"], best["b"]], [CENTRE, -CENTRE], atol=1e-7)
    assert isinstance(best["c"], optax.MaskedNode)

    mask = dict(a=True, b=False, c=False)
    with pytest.raises(ValueError, match="masked"):
        train(optax.masked(ag.accgraal(variant="paper"), mask), fun, params, 1)


@pytest.mark.parametrize("options", [dict(gamma=0.2), dict(variant="paper", gamma=0.1, theta=3.0)])
def test_inject_hyperparams(options):
    opt = optax.inject_hyperparams(ag.accgraal)(initial_step=1e-3, **options)
    np.testing.assert_allclose(train(opt, bowl, jnp.zeros(4), 3000)[0], CENTRE, atol=1e-4)


def test_extras_are_ignored_or_forwarded_by_name():
    x, opt = jnp.zeros(4), ag.accgraal(variant="paper")
    grads = jax.grad(bowl)(x, -CENTRE)
    extras = dict(value_fn=bowl, centre=-CENTRE, unknown=1)
    assert not opt.update(grads, opt.init(x), x, **extras)[1].altered
    updates, _ = ag.accgraal().update(grads, ag.accgraal().init(x), x, **extras)
    assert updates @ grads < 0


@pytest.mark.parametrize("variant", ["one_call", "paper"])
def test_a_step_out_of_the_domain_is_retreated_from(variant):
    fun = lambda x: jnp.sum(30 * x - jnp.log(x))  # NaN with a finite gradient below zero
    opt = optax.apply_if_finite(ag.accgraal(variant=variant, initial_step=1.0), 5)
    _, state, _ = train(opt, fun, jnp.ones(2), 3000)
    np.testing.assert_allclose(ag.best_params(state), 1 / 30, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(restart=False),
        dict(variant="paper"),
        dict(metric="dense"),
        dict(metric="limited_memory"),
    ],
)
def test_running_on_after_convergence_stays_put(float32, options):
    _, state, path = train(
        ag.accgraal(**options), bowl, jnp.zeros(4), 20_000, record=lambda p, _: p
    )
    assert np.abs(np.asarray(path[10_000:]) - CENTRE).max() < 1e-3
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("variant", ["one_call", "paper"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_dtypes_never_change_and_one_compile_serves(variant, dtype):
    target = jnp.asarray([1 + 2j, -1j] if dtype == "complex64" else [1, -2], dtype)
    fun = lambda x: jnp.sum(abs(x - target) ** 2)
    opt, params, traces = ag.accgraal(variant=variant), jnp.zeros(2, dtype), []

    @jax.jit
    def step(params, state):
        traces.append(None)
        value, grads = jax.value_and_grad(fun)(params)
        updates, state = opt.update(
            grads.conj(), state, params, value=value.astype("float16"), value_fn=fun
        )
        assert updates.dtype == dtype
        return params + updates, state

    state = opt.init(params)
    for _ in range(500):
        params, state = step(params, state)
    assert len(traces) == 1 and abs(ag.best_params(state) - target).max() < 0.03


@pytest.mark.parametrize("options", [{}, dict(variant="paper"), dict(metric="auto", bounds=(0, 1))])
def test_init_takes_shapes_and_leafless_trees_and_allows_donation(options):
    opt, params = ag.accgraal(**options), {"w": jnp.ones(3)}
    state = opt.init(params)
    assert jax.tree.structure(
        opt.init({"w": jax.ShapeDtypeStruct((3,), float)})
    ) == jax.tree.structure(state)
    marked = optax.tree.map_params(opt, lambda leaf: leaf + 1, state)
    np.testing.assert_array_equal(ag.best_params(marked)["w"], 2)
    jax.jit(lambda *both: jax.tree.map(jnp.copy, both), donate_argnums=(0, 1))(params, state)


def test_the_default_holds_three_buffers():
    sizes = [leaf.size for leaf in jax.tree.leaves(ag.accgraal().init(jnp.zeros(100)))]
    assert sorted(set(sizes)) == [1, 100] and sizes.count(100) == 3


def test_rosenbrock():
    _, state, _ = train(ag.accgraal(), rosenbrock, jnp.array([-1.2, 1]), 5000, with_value=False)
    np.testing.assert_allclose(ag.best_params(state), 1, atol=1e-5)


@jax.default_matmul_precision("highest")
def test_a_small_network_trains_and_minibatch_noise_does_no_harm(float32):
    rng = np.random.default_rng(0)
    X = jnp.asarray(rng.normal(size=(512, 3)))
    y = jnp.sin(X[:, 0]) * X[:, 1]
    start = [jnp.asarray(rng.normal(size=shape)) / 2 for shape in ((3, 16), (16,), (16,))]

    def loss(p, rows=slice(None)):
        return jnp.mean((jnp.tanh(X[rows] @ p[0] + p[1]) @ p[2] - y[rows]) ** 2)

    opt = ag.accgraal()
    losses = train(opt, loss, start, 600, record=lambda _, state: loss(ag.best_params(state)))[2]
    assert np.all(np.diff(losses[::10]) <= 0) and losses[-1] < losses[0] / 100

    def noisy(carry, rows):
        updates, state = opt.update(jax.grad(loss)(carry[0], rows), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), loss(carry[0])

    _, losses = jax.lax.scan(noisy, (start, opt.init(start)), rng.integers(512, size=(3000, 32)))
    assert np.all(losses[100:] < losses[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (dict(bounds=(0.1, 2.0)), np.clip(CENTRE, 0.1, 2)),
        (
            dict(prox=ag.prox.l1(2.0), metric="auto"),
            np.sign(CENTRE) * np.maximum(abs(CENTRE) - 2 / STIFFNESS, 0),
        ),
        (dict(prox=ag.prox.elastic_net(0.0, 0.5)), DECAYED),
        (dict(prox=optax.projections.projection_non_negative), np.maximum(CENTRE, 0)),
    ],
)
def test_bounds_and_prox(options, expected):
    _, state, path = train(ag.accgraal(**options), bowl, -jnp.ones(4), 400, record=lambda p, _: p)
    best = ag.best_params(state)
    np.testing.assert_allclose(best, expected, atol=1e-7)
    np.testing.assert_array_equal(best == 0, expected == 0)
    lower, upper = options.get("bounds", (-np.inf, np.inf))
    assert np.all((path[1:] >= lower) & (path <= upper)[1:])


def test_flax_train_state():
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(4)}, tx=ag.accgraal())
    step = lambda _, state: state.apply_gradients(grads={"w": jax.grad(bowl)(state.params["w"])})
    np.testing.assert_allclose(
        jax.lax.fori_loop(0, 300, step, state).params["w"], CENTRE, atol=1e-7
    )


def test_a_donated_update_makes_no_copy_of_the_parameters():
    opt, w = ag.accgraal(), jnp.zeros(10**5)

    def step(w, state, grads):
        updates, state = opt.update(grads, state, w)
        return w + updates, state

    program = jax.jit(step, donate_argnums=(0, 1)).lower(w, opt.init(w), w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes / 2


def test_flax_nnx_optimizer():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it lags behind the newest JAX
    X, y = regression(30, 3)
    model = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ag.accgraal(), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda m: jnp.mean((m(X)[:, 0] - y) ** 2))(model)
        optimizer.update(model, grads, value=value)

    for _ in range(80):
        step(model, optimizer)
    expected = np.linalg.lstsq(X, y)[0]
    np.testing.assert_allclose(model.kernel[:, 0], expected, atol=1e-4)
    np.testing.assert_allclose(
        ag.best_params(optimizer.opt_state)["kernel"][:, 0], expected, atol=1e-4
    )


def test_numpyro():
    def model():
        mean = numpyro.param("mean", jnp.zeros(4))
        numpyro.sample("y", numpyro.distributions.Normal(mean), obs=CENTRE)

    opt = numpyro.optim.optax_to_numpyro(ag.accgraal())
    svi = numpyro.infer.SVI(model, lambda: None, opt, numpyro.infer.Trace_ELBO())
    np.testing.assert_allclose(
        svi.run(jax.random.key(0), 100, progress_bar=False).params["mean"], CENTRE, atol=1e-7
    )


def test_optimistix():
    solver = optimistix.OptaxMinimiser(ag.accgraal(), rtol=1e-10, atol=1e-10)
    found = optimistix.minimise(lambda x, _: bowl(x), solver, jnp.zeros(4), max_steps=1000)
    np.testing.assert_allclose(found.value, CENTRE, atol=1e-6)


def test_misuse_names_the_cause():
    x, opt, paper = jnp.zeros(4), ag.accgraal(), ag.accgraal(variant="paper")
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        opt.update(x, opt.init(x))
    with pytest.raises(ValueError, match="value_fn"):
        paper.update(x, paper.init(x), x)
    with pytest.raises(ValueError, match="scalar loss"):
        opt.update(x, opt.init(x), x, value=x)
    with pytest.raises(TypeError, match=r"params\['n'\] is not floating"):
        opt.init({"n": jnp.arange(3)})
    with pytest.raises(ValueError, match="holds an accgraal state"):
        ag.best_params(optax.adam(1.0).init(x))
