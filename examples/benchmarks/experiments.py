"""Test the paper's claims: draw the figures and print the tables of docs/experiments.md."""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_svmlight_file

import accgraal_jax as ag
from examples.benchmarks import composite, objectives, problems, report, rivals
from examples.benchmarks.rivals import OURS, TOLD_L, TOLD_L0_L1, TUNING_FREE, Task

METHODS = OURS | TUNING_FREE | TOLD_L | TOLD_L0_L1
_COLOURS = dict(
    zip(METHODS, ["black", "crimson", *plt.cm.tab20.colors[:6], *plt.cm.tab20.colors[8:]])
)


def _draw(axis: Any, name: str, *curve: Any, **style: Any) -> None:
    axis.plot(*curve, color=_COLOURS[name], lw=2.2 if name in OURS else 1.3, label=name, **style)


def _figure(panels: int = 1) -> tuple[Any, Any]:
    return plt.subplots(
        1, panels, figsize=(5.5 + 2.2 * panels, 4), layout="constrained", sharey=True
    )


def _counts(costs: list[float]) -> list[str]:
    return [f"{cost:,.0f}" if cost < np.inf else "–" for cost in costs]


def _certified_gap(task: Task, budget: int, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    opt, is_paper = ag.accgraal(**options), "variant" in options

    def step(carry: Any, _: None) -> Any:
        value, grad = jax.value_and_grad(task.fun)(carry[0])
        updates, state = opt.update(grad, carry[1], carry[0], value=value, value_fn=task.fun)
        return (carry[0] + updates, state), (state if is_paper else state.method.epoch).H

    H = jax.lax.scan(step, (task.x0, opt.init(task.x0)), length=budget // (1 + is_paper))[1]
    first_move = 0.8 * (H[0] / 4) ** 2 if is_paper else 0  # (½ + γθ)·η₀²‖∇f(x₀)‖²
    return (1 + is_paper) * np.arange(1, len(H) + 1), (task.distance**2 / 2 + first_move) / H


def rate(budget: int) -> Any:
    n = budget // 2 + 1
    answer = 1 - np.arange(1, n + 1) / (n + 1)

    def worst_case(x: Any) -> Any:
        return (jnp.sum(jnp.diff(x, prepend=0, append=0) ** 2) / 2 - x[0]) / 4

    task = Task(
        worst_case, np.zeros(n), float(worst_case(answer)), 1.0, distance=np.linalg.norm(answer)
    )
    figure, axis = _figure()
    for name, method in (OURS | TUNING_FREE | TOLD_L).items():
        gaps = rivals.run(method, task, budget)[0]
        _draw(axis, name, np.arange(1, len(gaps) + 1), gaps)
    # The certificate's bound needs one unbroken epoch.
    for name, options in (("paper", {"variant": "paper"}), ("one-call (ours)", {"restart": False})):
        evals, bound = _certified_gap(task, budget, **options)
        axis.plot(evals, bound, "--", color=_COLOURS[name], lw=1, label=f"bound, {name.split()[0]}")
    k = np.array([budget / 5, budget])
    for power, style in ((1, ":"), (2, "-.")):
        axis.plot(
            k, 0.3 * (k[0] / k) ** power, style, color="grey", label=f"slope 1/k{'²' * (power - 1)}"
        )
    axis.set(xscale="log", yscale="log", xlabel="evaluations", ylabel="f − f*", ylim=(1e-9, 1))
    axis.set_title(f"Nesterov's worst-case function, {n:,} unknowns")
    return figure


def _logistic(X: np.ndarray, y: np.ndarray) -> Task:
    args = jnp.asarray(X), jnp.where(y > y.min(), 1.0, -1.0), 1 / len(y)
    best = ag.minimize(objectives.logistic, np.zeros(X.shape[1]), args)
    L = np.linalg.norm(X, 2) ** 2 / (4 * len(y)) + 1 / len(y)
    return Task(
        lambda w: objectives.logistic(w, *args),
        np.zeros(X.shape[1]),
        float(best.value),
        L,
        distance=float(np.linalg.norm(best.x)),
    )


def first_step(budget: int) -> Any:
    task, steps = _logistic(*problems.table("breast_cancer", True)), 10.0 ** np.arange(-12, 0, 2)
    figure, axis = _figure()
    lines = []
    for name in (*OURS, "AC-FGM", "AdaNAG", "AdaNAG-G12"):
        costs = [
            rivals.cost(functools.partial(METHODS[name], initial_step=step), task, budget, 1e-4)
            for step in steps
        ]
        _draw(axis, name, steps, costs, marker="o")
        lines.append([name, *_counts(costs)])
    print(report.table(["η₀", *(f"{step:.0e}" for step in steps)], lines))
    axis.set(xscale="log", yscale="log", xlabel="η₀", ylabel="evaluations to a gap of 1e-4")
    axis.set_title(f"Logistic regression; runs past {budget:,} are left out")
    return figure


def growth(budget: int) -> Any:
    task = Task(lambda x: jnp.sum(jnp.cosh(x)), np.linspace(15, 20, 5), 5.0)
    figure, axis = _figure()
    for name in (*OURS, "AdGD", "AC-FGM", "AdaNAG"):
        method = functools.partial(METHODS[name], restart=False) if name in OURS else METHODS[name]
        gaps, steps = rivals.run(method, task, min(budget, 1200), 1e-6)
        _draw(axis, name, steps)
        if name in OURS:
            # Here the Hessian's trace is f itself.
            smoothness = (gaps[:: len(gaps) // len(steps)] + 5) / 5
            axis.plot(
                1 / smoothness,
                "--",
                color=_COLOURS[name],
                lw=1,
                label=f"1 / curvature, {name.split()[0]}",
            )
    axis.set(yscale="log", xlabel="iteration", ylabel="step size", xlim=(0, 600))
    axis.set_title("Σ cosh(x), from x ≈ 20, without restarts")
    return figure


def generalised_smoothness(budget: int) -> Any:
    functions = {
        "cosh(x) − 1": (lambda x: jnp.sum(jnp.cosh(x) - 1), 1.0),
        "exp(x) − x − 1": (lambda x: jnp.sum(jnp.expm1(x) - x), 1.0),
        "x⁴/4": (lambda x: jnp.sum(x**4) / 4, 4.0),
    }
    direction, distances = np.array([0.8, -0.5, 0.3, 0.1, -0.1]), [2, 4, 8, 16, 32, 64, 128]
    figure, axes = _figure(3)
    for axis, (title, (fun, L0)) in zip(axes, functions.items()):
        tasks, lines = [Task(fun, D * direction, 0.0, L0, 1.0, D) for D in distances], []
        for name in (*OURS, "AdGD", "AC-FGM", "AdaNAG", *TOLD_L0_L1):
            costs = [rivals.cost(METHODS[name], task, budget, 1e-6) for task in tasks]
            _draw(axis, name, distances, costs, marker="o", ms=3)
            lines.append([name, *_counts(costs)])
        print(report.table([f"Σ {title}, L₁D =", *map(str, distances)], lines))
        axis.set(xscale="log", yscale="log", xlabel="L₁·D", title=f"Σ {title}")
    axes[0].set_ylabel("evaluations to a gap of 1e-6")
    return figure


def _tables(libsvm: Path | None) -> Iterator[tuple[str, Task]]:
    for name in ("breast_cancer", "digits", "fair", "wine"):
        yield name, _logistic(*problems.table(name, True))
    yield "iris, raw", _logistic(*problems.table("iris"))
    for name in ("mushrooms", "a9a.t") if libsvm else ():
        X, y = load_svmlight_file(str(libsvm / name))
        yield name, _logistic(X.toarray(), y)


def real_data(budget: int, libsvm: Path | None) -> Any:
    tasks = dict(_tables(libsvm))
    goals = {title: 1e-8 * (np.log(2) - task.least) for title, task in tasks.items()}
    figure, axis = _figure()
    lines = []
    for name, method in METHODS.items():
        costs = [rivals.cost(method, task, budget, goals[title]) for title, task in tasks.items()]
        mean = report.geometric_mean(np.minimum(costs, budget))
        lines.append([name, *_counts(costs), f"{'> ' * (np.inf in costs)}{mean:,.0f}"])
        _draw(axis, name, rivals.run(method, tasks["breast_cancer"], min(budget, 2000), 1e-10)[0])
    print(report.table(["Method", *tasks, "Geometric mean"], lines))
    axis.set(yscale="log", xlabel="evaluations", ylabel="f − f*", ylim=(1e-10, 1), xlim=(0, 2000))
    axis.set_title("Logistic regression on the breast-cancer table")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libsvm", type=Path, help="a folder with mushrooms and a9a.t")
    parser.add_argument("--budget", type=int, default=10_000, help="evaluations for one run")
    parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the figures")
    options = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    experiments = dict(
        rate=rate,
        first_step=first_step,
        growth=growth,
        smoothness=generalised_smoothness,
        real_data=functools.partial(real_data, libsvm=options.libsvm),
    )
    for name, experiment in experiments.items():
        figure = experiment(options.budget)
        figure.legend(
            *figure.axes[0].get_legend_handles_labels(), loc="outside right center", fontsize=8
        )
        figure.savefig(options.out / f"{name}.png", dpi=100)
    print(composite.compare(options.budget))


if __name__ == "__main__":
    main()
