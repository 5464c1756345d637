"""Warm time to a fixed gap, with each solver stopping by its own rule."""

import functools
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accgraal_jax._src.termination.constants import LOOSEST_TOL
from examples.benchmarks import solvers
from examples.benchmarks.problems import Problem

GAPS = {"float64": 1e-8, "float32": 1e-4}
LADDER = 10 ** np.arange(2, -14.1, -0.5)
MOST_STEPS = 20_000


@dataclass
class Result:
    """`seconds` is None if the gap was not reached within the caps."""

    seconds: float | None = None
    tol: float | None = None
    evals: float | None = None
    hvps: float = 0
    compile_seconds: float | None = None
    megabytes: float | None = None
    kernels: int | None = None
    step_kernels: int | None = None


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start


def interleaved(calls: dict[str, Callable[[], Any]], seconds: float = 0.25) -> dict[str, float]:
    """Median times, taking turns: 3 to 51 runs each, as fit into `seconds` apiece."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(51):
        for name, call in calls.items():
            if turn < 3 and sum(times[name]) < 8 * seconds or sum(times[name]) < seconds:
                times[name].append(timed(call)[1])
    return {name: float(np.median(runs)) for name, runs in times.items()}


def count_kernels(program: str) -> tuple[int, int]:
    """In a compiled program, and in the body of its quasi-Newton loop if it is one of ours."""
    computations = re.findall(r"^\S.*\{\n((?:.+\n)*?)\}", program, re.MULTILINE)
    launched = [body for body in computations if " fusion(" in body]
    counts = [len(re.findall(r" (?:fusion|dot|convolution|custom-call)\(", b)) for b in launched]
    steps = [
        n
        for n, body in zip(counts, launched)
        if "quasi_newton_step" in body and " while(" not in body
    ]
    return sum(counts), max(steps, default=0)


def _over_lanes(
    problem: Problem, solve: Callable[..., Any], on_host: bool = False
) -> Callable[..., Any]:
    if not problem.lanes:
        return solve
    if on_host:  # a path, one penalty at a time
        return lambda x0, args, l1, *rest: tuple(
            map(np.stack, zip(*(solve(x0, args, w, *rest) for w in l1)))
        )
    return jax.vmap(solve, (None, problem.axes, 0 if problem.is_path else None, None, None))


def _gap_meter(problem: Problem) -> Callable[[Any], float]:
    """The worst lane's (f(x) - f*) / (f(x₀) - f*), in float64."""

    def total(x: Any, args: Any, l1: Any) -> Any:
        return problem.fun(x, *args) + (0 if l1 is None else jnp.sum(l1 * abs(x)))

    if problem.lanes:
        total = jax.vmap(total, (0, problem.axes, 0 if problem.is_path else None))
    total = jax.jit(total)
    with jax.enable_x64():
        data = jax.device_put((problem.args, problem.l1))
        solve = jax.jit(_over_lanes(problem, solvers.ours(problem)))
        answer = solve(problem.x0, *data, 1e-4 if problem.x0.size > 10**5 else 1e-7, MOST_STEPS)[0]
        least = np.asarray(total(answer, *data))
        span = np.asarray(total(np.broadcast_to(problem.x0, answer.shape), *data)) - least

    def gap(x: Any) -> float:
        with jax.enable_x64():
            gaps = (np.asarray(total(np.asarray(x, float), *data)) - least) / np.maximum(
                span, 1e-300
            )
        if problem.bounds is None and np.nanmin(gaps, initial=0) < -1e-9:
            raise AssertionError(f"A solver beat the reference on {problem.name}.")
        return float(np.max(gaps))

    return gap


def _loosest(
    run: Callable[..., Any],
    reached: Callable[[Any], bool],
    ladder: np.ndarray,
    cap: float,
    is_ours: bool,
) -> tuple[float, int, Any] | None:
    """Bisect for the loosest tolerance that reaches the gap, within about `cap` seconds a run."""
    run(0.0, 2)
    found, low, high, steps = None, 0, len(ladder), 4
    while low < high:
        middle = low + (high - low) // 3  # loose runs are cheap
        (x, counts), seconds = timed(functools.partial(run, ladder[middle], steps))
        cut_short = np.max(counts[..., 0] if is_ours else counts) >= steps
        if cut_short and seconds < cap and steps < MOST_STEPS:
            steps = int(min(MOST_STEPS, steps * np.clip(1.5 * cap / seconds, 2, 30)))
        elif reached(x):
            found, high = (float(ladder[middle]), steps, np.asarray(counts)), middle
        elif cut_short or seconds > cap:
            break
        else:
            low = middle + 1
    return found


def measure(
    problem: Problem, dtypes: list[str], wanted: Callable[[str, str], bool], cap: float
) -> dict[str, dict[str, Result]]:
    """Results by dtype and solver. A solver gets `cap` seconds, or eight times ours if more."""
    gap = _gap_meter(problem)
    results = {}
    for dtype in dtypes:
        with jax.enable_x64(dtype == "float64"):
            lineup = {name: s for name, s in solvers.lineup(problem).items() if wanted(name, dtype)}
            results[dtype] = _compare(problem, lineup, lambda x: gap(x) <= GAPS[dtype], cap)  # noqa: B023
    return results


def _compare(
    problem: Problem, lineup: dict[str, solvers.Solve], reached: Callable[[Any], bool], cap: float
) -> dict[str, Result]:
    data = jax.tree.map(lambda a: jnp.asarray(a, float), (problem.x0, problem.args, problem.l1))
    results, calls, allowed = {}, {}, 20 * cap
    for name, solve in lineup.items():
        results[name], call = _prepare(problem, name, solve, data, reached, allowed)
        if name == solvers.OURS:
            allowed = cap if call is None else max(cap, 8 * timed(call)[1])
        elif call is not None and problem.lanes and name not in solvers.NOT_PEERS:
            allowed = min(allowed, max(cap, 3 * timed(call)[1]))  # batches are slow to lose
        if call is not None:
            calls[name] = call
    for name, seconds in interleaved(calls).items():
        results[name].seconds = seconds
    return results


def _prepare(
    problem: Problem,
    name: str,
    solve: solvers.Solve,
    data: Any,
    reached: Callable[[Any], bool],
    cap: float,
) -> tuple[Result, Callable[[], Any] | None]:
    """Compile a solver and find its tolerance. Returns the call to time, if there is one."""

    def limits(tol: float, steps: int) -> tuple[Any, Any]:
        return jnp.asarray(np.asarray(tol, data[0].dtype)), jnp.asarray(np.int32(steps))

    result, is_ours = Result(), name.startswith(solvers.OURS)
    if name not in (solvers.SWEEP, solvers.COORDINATE_DESCENT):
        solve = _over_lanes(problem, solve, name in solvers.ON_HOST)
    if name not in solvers.ON_HOST:
        solve, result.compile_seconds = timed(
            lambda: jax.jit(solve).lower(*data, *limits(1, 1)).compile()
        )
        result.kernels, result.step_kernels = count_kernels(solve.as_text())
        memory = solve.memory_analysis()
        result.megabytes = (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6

    relative = is_ours and name != solvers.BY_GRADIENT
    ladder = LADDER[LADDER < 1.1 * LOOSEST_TOL] if relative else LADDER
    found = _loosest(lambda *rung: solve(*data, *limits(*rung)), reached, ladder, cap, is_ours)
    if found is None:
        return result, None
    result.tol, steps, counts = found
    if is_ours:
        counts, result.hvps = counts[..., 0], float(counts[..., 1].mean())
    result.evals = float(counts.mean())
    return result, functools.partial(solve, *data, *limits(result.tol, steps))
