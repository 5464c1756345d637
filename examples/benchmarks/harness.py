"""Two races: to our default accuracy in x, and to a fixed gap in f."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from examples.benchmarks import solvers
from examples.benchmarks.problems import Problem
from examples.benchmarks.reference import TOL
from examples.benchmarks.timing import count_kernels, interleaved, timed

GAPS = {"float64": 1e-8, "float32": 1e-4}
LADDER = 10 ** np.arange(2, -16.1, -0.5)
MOST_STEPS = 50_000
LEAST_SECONDS = 0.2  # before a peer is cut off


@dataclass
class Run:
    """One solve. Errors are those of the worst lane."""

    solver: str
    tol: float
    steps: int  # the limit
    seconds: float
    evals: float
    hvps: float
    success: bool
    error: float  # in the terms of `tol`
    gap: float  # (f(x) - f*) / (f(x₀) - f*)
    cut_short: bool  # by the limit


class Judge:
    """Measures a point in float64, against our answer at a tight `tol`."""

    def __init__(self, problem: Problem) -> None:
        def total(x: Any, args: Any, l1: Any) -> Any:
            return problem.fun(x, *args) + (0 if l1 is None else jnp.sum(l1 * abs(x)))

        axes = 0, problem.axes, 0 if problem.is_path else None
        self.problem, self.total = (
            problem,
            jax.jit(jax.vmap(total, axes) if problem.lanes else total),
        )
        with jax.enable_x64():
            self.data = jax.device_put((problem.args, problem.l1))
            solve = solvers.ours(problem, "tol", sweep=bool(problem.lanes))
            answer, *_, success = solve(problem.x0, *self.data, 1e-8, MOST_STEPS)
        assert np.all(success), f"There is no reference for {problem.name}."
        self.answer = np.asarray(answer)
        self.scale = self._error_scale()
        self.least = self._value(self.answer)
        self.span = self._value(np.broadcast_to(problem.x0, self.answer.shape)) - self.least

    def _value(self, x: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            return np.asarray(self.total(x, *self.data))

    def _error_scale(self) -> np.ndarray:
        """Each entry's size, plus that of x in its unit. Past 1,000 unknowns, units are even."""
        problem = self.problem
        size = self._rows(abs(problem.identified(self.answer)))
        units = np.ones_like(size)
        if problem.x0.size <= 1000:

            def diagonal(x: Any, args: Any) -> Any:
                H = jax.linearize(lambda x: jax.grad(problem.fun)(x, *args), x)[1]
                basis = jnp.eye(x.size).reshape(-1, *x.shape)
                return jax.lax.map(lambda e: jnp.vdot(e, H(e)), basis)

            with jax.enable_x64():
                diagonal = jax.vmap(diagonal, (0, problem.axes)) if problem.lanes else diagonal
                units = (self._rows(jax.jit(diagonal)(self.answer, self.data[0])) + 1e-300) ** -0.5
        whole = units * np.max(size / units, axis=1, keepdims=True)
        return size + np.minimum(whole, size.max(axis=1, keepdims=True))

    def _rows(self, x: Any) -> np.ndarray:
        return np.reshape(np.asarray(x), (self.problem.lanes or 1, -1))

    def __call__(self, x: Any) -> tuple[float, float]:
        x = np.asarray(x, float)
        gaps = (self._value(x) - self.least) / np.maximum(self.span, 1e-300)
        if self.problem.bounds is None and np.nanmin(gaps, initial=0) < -1e-9:
            raise AssertionError(f"A solver beat the reference on {self.problem.name}.")
        errors = self._rows(abs(self.problem.identified(x - self.answer))) / self.scale
        return float(np.max(errors)), float(np.max(gaps))


class Entrant:
    """A solver, compiled for one problem and dtype."""

    def __init__(self, name: str, solve: solvers.Solve, data: Any, judge: Judge) -> None:
        self.name, self.solve, self.data, self.judge = name, solve, data, judge
        self.program: dict[str, float] = {}
        self.runs: dict[int, Run] = {}  # by rung of the ladder
        self.steps = 8  # the limit, which grows while runs are quick
        if name not in solvers.ON_HOST:
            self.solve, seconds = timed(
                lambda: jax.jit(solve).lower(*data, *self._limits(1, 1)).compile()
            )
            kernels, step_kernels = count_kernels(self.solve.as_text())
            memory = self.solve.memory_analysis()
            self.program = dict(
                compile_seconds=seconds,
                kernels=kernels,
                step_kernels=step_kernels,
                megabytes=(memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6,
            )
        timed(self.call(0.0, 2))

    def _limits(self, tol: float, steps: int) -> tuple[Any, Any]:
        return jax.device_put((np.asarray(tol, self.data[0].dtype), np.int32(steps)))

    def call(self, tol: float, steps: int) -> Callable[[], Any]:
        return functools.partial(self.solve, *self.data, *self._limits(tol, steps))

    def run(self, tol: float, steps: int) -> Run:
        (x, evals, *rest), seconds = timed(self.call(tol, steps))
        hvps, success = rest or (0, True)
        counts = float(np.mean(evals)), float(np.mean(hvps)), bool(np.all(success))
        cut_short = bool(np.max(evals) >= steps)
        return Run(self.name, tol, steps, seconds, *counts, *self.judge(x), cut_short)

    def search(self, measure: str, target: float, cap: float) -> Run | None:
        """The run at the loosest tolerance that is within the target, and within `cap` seconds."""

        def at(rung: int) -> Run:
            if rung not in self.runs:
                run = self.run(LADDER[rung], self.steps)
                while run.cut_short and run.seconds < cap and self.steps < MOST_STEPS:
                    self.steps = int(self.steps * np.clip(1.2 * cap / run.seconds, 1.5, 8))
                    run = self.run(LADDER[rung], self.steps)
                self.runs[rung] = run
            return self.runs[rung]

        def excess(rung: int) -> float:
            return np.nan_to_num(getattr(at(rung), measure) / target, nan=10, posinf=10)

        # Errors fall about as the tolerance does and gaps as its square, so no leap passes by much.
        rung, last = 0, len(LADDER) - 1
        while excess(rung) > 1:
            if rung == last or at(rung).seconds > cap or at(rung).cut_short:
                return None
            rung = min(rung + max(1, int(min(np.log10(excess(rung)), 4))), last)
        while rung > 0 and excess(rung - 1) <= 1:
            rung -= 1
        return at(rung)


def race(
    problem: Problem, judge: Judge, dtype: str, wanted: Callable[[str], Any]
) -> dict[str, Any]:
    """Our runs, and the fastest peer's in each race."""

    def narrow(array: Any) -> Any:
        return jnp.asarray(array, dtype if np.asarray(array).dtype.kind == "f" else None)

    data = jax.tree.map(narrow, (problem.x0, problem.args, problem.l1))
    entrants = {
        name: Entrant(name, solve, data, judge)
        for name, solve in solvers.lineup(problem).items()
        if wanted(name)
    }
    targets = {"error": TOL[dtype]}
    if not (problem.lanes or problem.penalised):
        targets["gap"] = GAPS[dtype]
    ours = [entrants[name].run(0, 0) for name in solvers.DEFAULTS if name in entrants]
    longest = max(LEAST_SECONDS, 8 * ours[0].seconds)
    peers = [entrants[n] for n in entrants if n not in (*solvers.DEFAULTS, solvers.BY_GRADIENT)]

    def within(measure: str, target: float) -> list[Run]:
        """Only the fastest peer counts, so a slower one is cut off."""
        runs: list[Run] = []
        for peer in peers:
            cap = min([longest, *(2 * run.seconds + 0.005 for run in runs)])
            runs += filter(None, [peer.search(measure, target, cap)])
        return runs

    fields = {"ours": ours} | {measure: within(measure, targets[measure]) for measure in targets}
    if solvers.BY_GRADIENT in entrants:
        ours += filter(None, [entrants[solvers.BY_GRADIENT].search("gap", GAPS[dtype], longest)])
    tried = (run for peer in peers for run in peer.runs.values())
    closest = min(tried, key=lambda run: np.nan_to_num(run.error, nan=np.inf))
    loosened = 10 ** max(0, np.ceil(np.log10(max(closest.error, 1e-300) / targets["error"])))
    if loosened > 1:
        fields["error"] = within("error", loosened * targets["error"]) or [closest]
    for field in targets:
        quickest = min((run.seconds for run in fields[field]), default=0)
        fields[field] = [run for run in fields[field] if run.seconds < 2 * quickest + 0.005]
    timed_runs = {(run.solver, run.tol): run for runs in fields.values() for run in runs}
    calls = {key: entrants[run.solver].call(run.tol, run.steps) for key, run in timed_runs.items()}
    for key, seconds in interleaved(calls, 0.15).items():
        timed_runs[key].seconds = seconds

    def fastest(runs: list[Run]) -> dict[str, Any] | None:
        return asdict(min(runs, key=lambda run: run.seconds)) if runs else None

    return dict(
        ours={run.solver: asdict(run) for run in ours},
        peers={measure: fastest(fields[measure]) for measure in targets},
        loosened=float(loosened),
        programs={name: entrant.program for name, entrant in entrants.items()},
    )
