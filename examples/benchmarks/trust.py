"""Count right answers and false successes on generated problems, for us and for the peers."""

import argparse
import collections
import functools
import multiprocessing
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import accgraal_jax as ag
from examples.benchmarks import everyday, generated, reference, report, separation
from examples.benchmarks.generated import objective
from examples.benchmarks.solvers import jaxopt


def steps(x0: Any, line_searches: bool = False) -> int:
    """The step limit: lower for the largest problems, and where each step is a line search."""
    return (1500 if x0.size > 1000 else 10_000) // (10 if line_searches else 1)


def ours(x0: Any, data: Any, tol: float, **options: Any) -> tuple[Any, ...]:
    sol = ag.minimize(objective, x0, (data,), tol=tol, max_steps=steps(x0), **options)
    return sol.x, sol.success, sol.unique


@jax.jit
def optax_lbfgs(x0: Any, data: Any, tol: float) -> tuple[Any, Any]:
    fun, opt = functools.partial(objective, data=data), optax.lbfgs()

    def step(carry: Any) -> Any:
        x, state, _, count = carry
        value, grad = optax.value_and_grad_from_state(fun)(x, state=state)
        updates, state = opt.update(grad, state, x, value=value, grad=grad, value_fn=fun)
        return x + updates, state, optax.tree.norm(state[-1].grad), count + 1

    start = x0, opt.init(x0), jnp.asarray(jnp.inf, x0.dtype), 0
    x, _, size, _ = jax.lax.while_loop(
        lambda c: (c[2] > tol) & (c[3] < steps(x0, True)), step, start
    )
    return x, size <= tol


@jax.jit
def optimistix_lbfgs(x0: Any, data: Any, tol: float) -> tuple[Any, Any]:
    sol = optimistix.minimise(
        objective, optimistix.LBFGS(tol, tol), x0, data, max_steps=steps(x0), throw=False
    )
    return sol.value, sol.result == optimistix.RESULTS.successful


@jax.jit
def jaxopt_lbfgs(x0: Any, data: Any, tol: float) -> tuple[Any, Any]:
    x, state = jaxopt.LBFGS(objective, tol=tol, maxiter=steps(x0, True), implicit_diff=False).run(
        x0, data
    )
    return x, state.error <= tol


_oracle = jax.jit(jax.value_and_grad(objective))


def scipy_lbfgsb(x0: Any, data: Any, tol: float) -> tuple[Any, Any]:
    def fun(x: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part, float) for part in _oracle(x.astype(x0.dtype), data)]

    result = scipy.optimize.minimize(
        fun, x0, jac=True, method="L-BFGS-B", options={"maxfun": steps(x0), "gtol": tol, "ftol": 0}
    )
    return result.x, result.success


SOLVERS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "accgraal": ours,
    "accgraal, limited memory": functools.partial(ours, metric="limited_memory"),
    "accgraal, no metric": functools.partial(ours, metric=None),
    "accgraal, paper": functools.partial(ours, variant="paper"),
    "optax.lbfgs": optax_lbfgs,
    "Optimistix LBFGS": optimistix_lbfgs,
    "JAXopt LBFGS": jaxopt_lbfgs,
    "SciPy L-BFGS-B": scipy_lbfgsb,
}


def tally(name: str, seeds: range, tol: float | None) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        case = generated.draw(seed)
        wanted = tol or case.tol
        with jax.enable_x64(case.x0.dtype == np.float64):
            x, success, *unique = SOLVERS[name](case.x0, jax.device_put(case.data), wanted)
        success, error = bool(success), case.error(x)
        false = success and error > 10 * wanted
        flagged = not all(unique) and case.coupling > reference.FLAT[case.x0.dtype.name]
        counts["resolvable"] += case.resolvable
        counts["solved"] += case.resolvable and success and not false
        counts["flagged"] += false and flagged
        counts["false"] += false and not flagged
        counts["far"] += false and not flagged and error > 0.1
        if false and name == "accgraal":
            kind = "Taken for flat" if flagged else "False success"
            print(f"{kind}, error {error:.1e}, {case.description}", flush=True)
    print(f"{name}, seeds from {seeds[0]}: {dict(counts)}", flush=True)
    return counts


def tally_everyday(seeds: range, sizes: tuple[int, ...] | None) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    # In order of size, so that the models in hand share a few programs.
    for seed in sorted(seeds, key=lambda seed: everyday.size(np.random.default_rng(seed), sizes)):
        model = everyday.draw(seed, sizes)
        sol = model.solve()
        outcome, error = reference.judge(model, sol)
        counts[outcome] += 1
        if outcome != "right":
            status = ag.Status(sol.status).name
            print(f"{outcome}: {status}, error {error:.1e}, {model.description}", flush=True)
    return counts


def tally_separation(seeds: range) -> collections.Counter[tuple[str, str]]:
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for kind in separation.KINDS[: len(seeds)]:
        for seed in seeds[separation.KINDS.index(kind) :: len(separation.KINDS)]:
            design, is_separated, status = separation.fit(kind, seed)
            counts["Separated" if is_separated else "With a minimiser", status.name] += 1
            if is_separated != (status == ag.Status.NO_MINIMISER):
                print(f"{status.name}: {kind}, {design}, seed {seed}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=370_000, help="lower ones were tuned on")
    parser.add_argument("--tol", type=float, help="by default 1e-6 in float64 and 3e-4 in float32")
    parser.add_argument("--solvers", nargs="+", default=list(SOLVERS), choices=SOLVERS)
    parser.add_argument("--everyday", action="store_true", help="our defaults on everyday models")
    parser.add_argument("--sizes", nargs="+", type=int, choices=everyday.SIZES, help="for those")
    parser.add_argument("--separation", action="store_true", help="and on fits to few rows")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    # Seeds alternate between the dtypes, so the two halves share no compiled program.
    dtypes = [("float32", "float64")[seed % 2] for seed in seeds[:2]]
    if options.everyday:
        with multiprocessing.get_context("spawn").Pool() as pool:
            halves = pool.starmap(tally_everyday, [(seeds[h::2], options.sizes) for h in (0, 1)])
        lines = [
            [dtype, *map(c.__getitem__, reference.OUTCOMES)] for dtype, c in zip(dtypes, halves)
        ]
        print(report.table(["dtype", *map(str.capitalize, reference.OUTCOMES)], lines))
        return
    if options.separation:
        with multiprocessing.get_context("spawn").Pool() as pool:
            even, odd = pool.map(tally_separation, [seeds[0::2], seeds[1::2]])
        lines = [[*key, even[key], odd[key]] for key in sorted(even + odd)]
        print(report.table(["Problem", "Status", *dtypes], lines))
        return
    jobs = [(name, seeds[half::2], options.tol) for name in options.solvers for half in (0, 1)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        halves = pool.starmap(tally, jobs, 1)
    lines = []
    for name, counts in zip(options.solvers, map(operator.add, halves[::2], halves[1::2])):
        solved = f"{counts['solved'] / counts['resolvable']:.1%} of {counts['resolvable']:,}"
        lines.append([name, solved, counts["false"], counts["far"], counts["flagged"]])
    header = ["Solver", "Solved, of the resolvable", "False successes", "Of those, over 10% off"]
    print(report.table([*header, "Taken for flat"], lines))


if __name__ == "__main__":
    main()
