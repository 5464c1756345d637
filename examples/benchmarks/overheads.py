"""Time what the main benchmark does not: updates, eager calls, scaling and derivatives."""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

import accgraal_jax as ag
from examples.benchmarks import objectives, problems, report
from examples.benchmarks.solvers import jaxopt
from examples.benchmarks.timing import interleaved, timed

Lines = Iterator[tuple[str, str]]


def _warm(calls: dict[Any, Callable[[], Any]]) -> dict[Any, float]:
    for call in calls.values():
        timed(call)
    return interleaved(calls, seconds=1.0)


def updates(shrink: int) -> Lines:
    def stepper(opt: Any, params: Any) -> Callable[[], Any]:
        """A step as in a training loop, which donates its parameters and state."""

        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = opt.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        compiled = jax.jit(step, donate_argnums=(0, 1))
        carry = [(jax.tree.map(jnp.copy, params), opt.init(params))]

        def call() -> Any:
            carry[0] = compiled(*carry[0], params)
            return carry[0]

        return call

    for leaves, kind in ((1, "leaf"), (200, "leaves")):
        shape = leaves, 10**7 // shrink // leaves
        params = list(jnp.asarray(np.random.default_rng(0).normal(size=shape), "float32"))
        seconds = _warm(
            {"ours": stepper(ag.accgraal(), params), "adam": stepper(optax.adam(1e-3), params)}
        )
        yield (
            f"An update of 10⁷ parameters in {leaves} {kind}, over `optax.adam`'s",
            report.times(seconds["ours"] / seconds["adam"]),
        )


def eager_call() -> Lines:
    problem = problems.fit("logistic", "iris", False)
    data = jax.device_put((problem.x0, problem.args))
    solve = functools.partial(ag.minimize, problem.fun)
    jitted = jax.jit(lambda *data: solve(*data).x)
    seconds = _warm({"eager": lambda: solve(*data).x, "jit": lambda: jitted(*data)})
    yield (
        "What an eager call adds to a jitted one",
        f"{1e3 * (seconds['eager'] - seconds['jit']):.2f} ms",
    )


def scaling(shrink: int) -> Lines:
    def tenfold(solve: Callable[..., Any], small: Any, large: Any) -> str:
        data = jax.device_put([small, large])
        programs = [jax.jit(solve).lower(*args).compile() for args in data]
        seconds = _warm({i: functools.partial(programs[i], *data[i]) for i in (0, 1)})
        memory = [program.memory_analysis().temp_size_in_bytes for program in programs]
        return f"{seconds[1] / seconds[0]:.1f}× the time, {memory[1] / memory[0]:.1f}× the memory"

    def restore(image: Any) -> Any:
        return ag.minimize(objectives.restoration, image, (image, 1.0, 0.08), max_steps=15).x

    def fit(X: Any, y: Any) -> Any:
        return ag.minimize(objectives.logistic, jnp.zeros(5), (X, y, 0.01), max_steps=6).x

    yield (
        "Ten times the unknowns (10⁵ to 10⁶), at equal steps",
        tenfold(
            restore, *((problems.photograph(int(side / shrink**0.5)),) for side in (316, 1000))
        ),
    )
    batches = (
        problems.small_fits("logistic", lanes // shrink, 20).args[:2] for lanes in (10**4, 10**5)
    )
    yield "Ten times the lanes (10⁴ to 10⁵), at equal steps", tenfold(jax.vmap(fit), *batches)

    problem = problems.small_fits("logistic", 10**6 // shrink, 20)
    args = jax.device_put(problem.args)
    program = (
        jax.jit(
            lambda args: (
                ag.sweep(problem.fun, problem.x0, args, in_axes=(None, problem.axes)).success
            )
        )
        .lower(args)
        .compile()
    )
    success, seconds = timed(lambda: program(args))
    megabytes = program.memory_analysis().temp_size_in_bytes / 1e6
    yield (
        "`sweep` of a million small fits",
        f"{seconds:.1f} s, {megabytes:.0f} MB beside the data, {success.mean():.2%} solved",
    )


def derivative() -> Lines:
    """Each solver at the loosest tolerance that gives every entry of the gradient to 1e-3."""
    X, y = problems.table("breast_cancer", True)
    train, validation = jax.device_put([(X[i::2], 2 * y[i::2] - 1) for i in (0, 1)])
    x0, penalties = jnp.zeros(31), jnp.geomspace(1e-3, 1, 16)

    def fun(w: Any, penalty: Any) -> Any:
        return objectives.logistic(w, *train, penalty)

    solvers = {
        "ours": lambda p, tol: ag.minimize(fun, x0, (p,), tol=tol).x,
        "Optimistix BFGS": lambda p, tol: (
            optimistix.minimise(
                fun, optimistix.BFGS(tol, tol), x0, p, max_steps=2000, throw=False
            ).value
        ),
        "Optimistix LBFGS": lambda p, tol: (
            optimistix.minimise(
                fun, optimistix.LBFGS(tol, tol), x0, p, max_steps=2000, throw=False
            ).value
        ),
        "JAXopt LBFGS": lambda p, tol: jaxopt.LBFGS(fun, tol=tol).run(x0, p).params,
    }

    def gradient(solve: Callable[..., Any]) -> Any:
        return jax.jit(
            jax.vmap(
                jax.grad(lambda *a: objectives.logistic(solve(*a), *validation, 0.0)), (0, None)
            )
        )

    gradients = {name: gradient(solve) for name, solve in solvers.items()}
    exact, calls = gradients["ours"](penalties, 1e-10), {}
    for name, compute in gradients.items():
        for tol in 10 ** np.arange(-9, -0.9, 0.5):
            if np.allclose(compute(penalties, float(tol)), exact, rtol=1e-3, atol=0):
                calls[name] = functools.partial(compute, penalties, float(tol))
    seconds = _warm(calls)
    ours = seconds.pop("ours")
    peer = min(seconds, key=seconds.get)
    yield (
        f"A validation-loss gradient over 16 penalties: the fastest peer's time ({peer}) over ours",
        report.times(seconds[peer] / ours),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes, for a trial run")
    shrink = parser.parse_args().shrink
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    lines = [*updates(shrink), *eager_call(), *scaling(shrink), *derivative()]
    print(report.table(["What", "Measured"], lines))


if __name__ == "__main__":
    main()
