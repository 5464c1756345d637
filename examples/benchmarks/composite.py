"""The method with no metric on composite problems, against FISTA and JAXopt."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import accgraal_jax as ag
from examples.benchmarks import objectives, problems, report, rivals
from examples.benchmarks.solvers import jaxopt
from examples.benchmarks.timing import interleaved

GAP = 1e-10


class Composite(NamedTuple):
    name: str
    fun: Callable[..., Any]
    x0: np.ndarray
    options: dict[str, Any]  # the penalty as we take it
    prox: Callable[[Any, Any], Any]  # and as the others do
    penalty: Callable[[Any], Any] | None  # None for a projection


def _l1(name: str, fun: Callable[..., Any], size: int, strength: float) -> Composite:
    def prox(v: Any, step: Any) -> Any:
        return jaxopt.prox.prox_lasso(v, strength, step)

    options = {"prox": ag.prox.l1(strength)}
    return Composite(name, fun, np.zeros(size), options, prox, lambda x: strength * abs(x).sum())


def _completion(rng: np.random.Generator, rows: int, columns: int, strength: float) -> Composite:
    M = rng.normal(size=(rows, 3)) @ rng.normal(size=(3, columns))
    seen = rng.random(M.shape) < 0.5

    def shrink(V: Any, step: Any) -> Any:
        U, s, Wt = jnp.linalg.svd(V, full_matrices=False)
        return U * jnp.maximum(s - step * strength, 0) @ Wt

    def nuclear(X: Any) -> Any:
        return strength * jnp.linalg.svd(X, compute_uv=False).sum()

    def fun(X: Any) -> Any:
        return jnp.sum(seen * (X - M) ** 2) / 2

    options = {"prox": ag.prox.custom(shrink, nuclear)}
    return Composite(f"nuclear norm {rows}×{columns}", fun, 0 * M, options, shrink, nuclear)


def composites() -> Iterator[Composite]:
    def loss(objective: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        return lambda w: objective(w, *args)

    rng, squares = np.random.default_rng(1), objectives.least_squares
    X = rng.normal(size=(200, 500)) + rng.normal(size=(200, 1)) / 2
    y = X[:, :15] @ rng.normal(size=15) + rng.normal(size=200)
    yield _l1("lasso 200×500", loss(squares, X, y), 500, 0.05)
    yield _l1("lasso diabetes", loss(squares, *problems.table("diabetes", True)), 11, 0.1)
    for name, strength in (("breast_cancer", 0.003), ("digits", 0.002)):
        A, labels = problems.table(name, True)
        fun = loss(objectives.logistic, A, np.where(labels > 0, 1.0, -1.0), 0.0)
        yield _l1(f"L1 logistic {name}", fun, A.shape[1], strength)

    box = {"bounds": (-0.2, 0.3)}
    fun = loss(squares, X[:, :150], y)
    yield Composite("box 200×150", fun, np.zeros(150), box, lambda v, _: v.clip(-0.2, 0.3), None)

    simplex = optax.projections.projection_simplex
    fun = loss(squares, X, X @ rng.dirichlet(np.full(500, 0.05)) + rng.normal(size=200) / 10)
    x0 = np.full(500, 1 / 500)
    yield Composite("simplex 200×500", fun, x0, {"prox": simplex}, lambda v, _: simplex(v), None)

    def by_groups(v: Any, step: Any) -> Any:
        shrink = jax.vmap(lambda group: jaxopt.prox.prox_group_lasso(group, 0.1, step))
        return shrink(v.reshape(-1, 5)).ravel()

    def group_norms(x: Any) -> Any:
        return 0.1 * jnp.linalg.norm(x.reshape(-1, 5), axis=1).sum()

    groups = {"prox": ag.prox.group_lasso(0.1, np.arange(500) // 5)}
    fun = loss(squares, X, y)
    yield Composite("group lasso 200×500", fun, np.zeros(500), groups, by_groups, group_norms)
    yield _completion(rng, 40, 30, 0.5)


def task_of(problem: Composite) -> tuple[rivals.Task, float]:
    """The problem for the NumPy drivers, and the gap to reach."""
    least = float(ag.minimize(problem.fun, problem.x0, tol=1e-9, **problem.options).value)
    penalty = jax.jit(problem.penalty or (lambda x: 0.0))
    task = rivals.Task(problem.fun, problem.x0, least, prox=jax.jit(problem.prox), penalty=penalty)
    return task, GAP * float(problem.fun(problem.x0) + penalty(problem.x0) - least)


def evaluations(problem: Composite, task: rivals.Task, goal: float, budget: int) -> list[float]:
    """Ours and FISTA's."""
    ours = functools.partial(rivals.accgraal, **problem.options)
    return [rivals.cost(method, task, budget, goal) for method in (ours, rivals.fista)]


def _seconds(problem: Composite, task: rivals.Task, goal: float, budget: int) -> dict[str, float]:
    """Each solver at the loosest of its own tolerances that reaches the gap."""

    def ours(x0: Any, tol: Any) -> Any:
        options = problem.options | {"metric": None, "max_steps": budget}
        return ag.minimize(problem.fun, x0, gtol=tol, **options).x

    def theirs(x0: Any, tol: Any, **options: Any) -> Any:
        options |= {"tol": tol, "maxiter": budget, "implicit_diff": False, "unroll": False}
        if problem.penalty is None:
            solver = jaxopt.ProjectedGradient(problem.fun, problem.prox, **options)
        else:
            solver = jaxopt.ProximalGradient(
                problem.fun, lambda v, _, t: problem.prox(v, t), **options
            )
        return solver.run(x0, None).params

    solvers = {
        "ours": ours,
        "accelerated": theirs,
        "plain": functools.partial(theirs, acceleration=False),
    }
    x0, calls = jnp.asarray(problem.x0), {}
    for name, solve in zip(solvers, map(jax.jit, solvers.values())):
        for tol in jnp.asarray(10 ** np.arange(-2, -10.1, -0.5)):
            x = solve(x0, tol)
            if problem.fun(x) + task.penalty(x) - task.least <= goal:
                calls[name] = functools.partial(solve, x0, tol)
                break
    return interleaved(calls)


def compare(budget: int) -> str:
    lines, ratios = [], []
    for problem in composites():
        task, goal = task_of(problem)
        ours, fista = evaluations(problem, task, goal, budget)
        seconds = _seconds(problem, task, goal, budget)
        own, peer = seconds.pop("ours", np.inf), min(seconds.values(), default=np.inf)
        ratios.append((fista / ours, peer / own))
        counts, times = (
            map(report.number, (ours, fista)),
            (report.number(t, 1e3) for t in (own, peer)),
        )
        lines.append([problem.name, *counts, *times, *map(report.times, ratios[-1])])
    means = [report.times(report.geometric_mean(column)) for column in zip(*ratios)]
    header = "Problem", "Ours", "FISTA", "Ours, ms", "JAXopt, ms", "Evaluations saved", "Speed"
    return report.table(header, [*lines, ["Geometric mean", *[""] * 4, *means]])
