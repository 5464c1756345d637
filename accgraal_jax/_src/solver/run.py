"""From a traced call to the end of its loop. No derivative passes through here."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import metric as metrics
from accgraal_jax._src import vectors
from accgraal_jax._src.control import detach, follow
from accgraal_jax._src.inputs import options
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.inputs.static import combine, partition
from accgraal_jax._src.method.penalty import ridge
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton import cancellation, linearisation
from accgraal_jax._src.newton.hessian import Probed
from accgraal_jax._src.newton.work import Work
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.lanes import Lanes, chunk_width, chunked_under_vmap
from accgraal_jax._src.solver.loop import Loop
from accgraal_jax._src.solver.progress import Bar
from accgraal_jax._src.solver.refresh import with_room_for_a_factor
from accgraal_jax._src.solver.schedule import Run
from accgraal_jax._src.solver.solution import History
from accgraal_jax._src.states import SolverState
from accgraal_jax._src.termination import constants
from accgraal_jax._src.vectors import Vector
from accgraal_jax.prox import PSD, Nuclear


class Ending(NamedTuple):
    """The part of a run that outlives it."""

    best: Point  # with F's value
    scaling: Vector  # about 1/√Hᵢᵢ
    status: Array
    error: Array
    unique: Array
    steps: Array
    evals: Array
    products: Array


Finish = tuple[Ending, SolverState, History | None]


class Warm(NamedTuple):
    """Where to start in place of x0, if it `is_set`."""

    x: Vector
    metric: metrics.Metric
    probed: Probed | None
    is_set: Array


def work_of(call: Call) -> Work:
    functions = filter(None, call.functions)
    work = Work.of(op.equation for function in functions for op in function.program.operations)
    return work._replace(calls_lapack=work.calls_lapack or isinstance(call.prox, Nuclear | PSD))


def solve(
    settings: Settings,
    call: Call,
    history_steps: int | None = None,
    progress: bool = False,
    lanes: int = 1,
) -> Finish:
    def solve_lane(call: Call, lanes: int) -> Finish:
        return finish(*iterate(*begin(settings, call, history_steps, lanes), progress))

    return in_step(solve_lane, call, Layout(call.x0, "x0").size, lanes)


def in_step[T](solve_lane: Callable[[Call, int], T], call: Call, size: int, lanes: int = 1) -> T:
    """`solve_lane(call, lanes)`, which learns of any `vmap` around it how many lanes there are."""
    (arrays, remainder), work = partition(call), work_of(call)

    def width(lanes: Lanes) -> int:
        """Lanes that may lie on several devices stay together, if that is safe."""
        width = chunk_width(work, size, lanes.data, jax.default_backend())
        return width if jax.device_count() == 1 or work.calls_lapack else lanes.number

    def on_arrays(arrays: list[Any], lanes: int) -> T:
        return solve_lane(combine(arrays, remainder), lanes)

    return chunked_under_vmap(on_arrays, width)(detach(arrays), lanes)


def begin(
    settings: Settings, call: Call, history_steps: int | None, lanes: int, warm: Warm | None = None
) -> tuple[Loop, Run]:
    problem = dataclasses.replace(pose(call, lanes), on_a_path=warm is not None)
    saved = call.state
    dtype, penalty = vectors.real_dtype(problem.x0), problem.penalty
    is_paper = settings.variant == "paper"
    metric = metrics.create(
        None if is_paper else options.metric_for(settings.metric, penalty),
        problem.x0,
        settings.memory,
        faces=penalty is not None,
        work=problem.work.total / vectors.size(problem.x0),
    )
    x, is_warm = problem.x0, jnp.bool(False)
    if saved is not None:
        _check_state(saved, x, metric, settings)
        x, metric = follow(saved.method.best.x, x), saved.method.metric
        is_warm = saved.method.trust.step == 1
    if settings.metric == "auto" and settings.memory is None:
        metric = with_room_for_a_factor(problem, metric)
    if warm is not None:
        x, metric, is_warm = vectors.where(warm.is_set, warm.x, x), warm.metric, warm.is_set
    if penalty is not None and x is not problem.x0:
        x = penalty.project(x)

    tol = call.tol
    if tol is not None or call.gtol is None:
        tol = constants.DEFAULT_TOL[jnp.finfo(dtype).bits] if tol is None else tol
        tol = jnp.clip(jnp.asarray(tol).astype(dtype), jnp.finfo(dtype).tiny, constants.LOOSEST_TOL)
    start, cancelled = cancellation.evaluate(problem, x)
    loop = Loop(
        problem=problem,
        start=start,
        cancelled=cancelled,
        metric=metric,
        tol=tol,
        gtol=None if call.gtol is None else jnp.asarray(call.gtol).astype(dtype),
        max_steps=jnp.minimum(call.max_steps, 2**30).astype(jnp.int32),
    )
    history = None if history_steps is None else History.blank(history_steps, dtype)
    first = loop.begin(is_paper, saved, is_warm, history)
    return loop, follow(first._replace(probed=warm and warm.probed), x)


def iterate(loop: Loop, run: Run, progress: bool = False) -> tuple[Loop, Run]:
    if not progress:
        return loop, lax.while_loop(loop.is_active, loop.advance, run)
    bar = Bar("step")

    def advance(run: Run) -> Run:
        new = loop.advance(run, most_steps=10)
        bar.advance(new.walk.steps - run.walk.steps, value=new.walk.state.best.value)
        return new

    run = lax.while_loop(loop.is_active, advance, run)
    bar.close(run.walk.steps)
    return loop, run


def finish(loop: Loop, run: Run) -> Finish:
    state, steps = run.walk.state, run.walk.steps
    scaling = run.scaling
    if state.metric is not None and loop.method.takes_quasi_newton_steps(state.metric):
        scaling = jax.tree.map(jnp.sqrt, state.metric.diagonal)
    ending = Ending(
        best=state.best.replace(value=state.best.value + state.penalty_value),
        scaling=scaling,
        status=run.status,
        error=run.error,
        unique=run.unique,
        steps=steps,
        evals=steps + run.extra_evals,
        products=run.products,
    )
    return ending, loop.save(run), run.walk.history


def pose(call: Call, lanes: int = 1) -> Problem:
    layout = Layout(call.x0, "x0")
    penalty, objective = call.penalty(layout), call.objective(layout)

    def smooth(x: Vector) -> Array:
        return objective(x)[0].astype(layout.dtype) + ridge(penalty, x)

    closed_over = [function.arrays for function in filter(None, call.functions)]
    x0 = follow(layout.pack(call.x0), (call._replace(x0=None, functions=None), closed_over))
    value_dtype = call.functions.fun.program.output_dtypes[0]
    return Problem(
        smooth=smooth,
        penalty=penalty,
        x0=x0 if penalty is None else penalty.project(x0),
        value_eps=max(constants.eps(value_dtype), constants.eps(layout.dtype)),
        work=work_of(call),
        has_hessian=linearisation.has_derivative(jax.grad(smooth), x0),
        lanes=lanes,
    )


def _check_state(saved: Any, x: Vector, metric: metrics.Metric, settings: Settings) -> None:
    """The default memory follows the objective's cost, so a saved metric keeps its own."""

    def types(tree: Any) -> list[Any]:
        return [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in jax.tree.leaves(tree)]

    fits = (
        isinstance(saved, SolverState)
        and types(saved.method.best.x) == types(x)
        and (saved.paper is not None) == (settings.variant == "paper")
        and type(saved.method.metric) is type(metric)
        and (settings.memory is None or types(saved.method.metric) == types(metric))
    )
    if not fits:
        raise ValueError(
            "state does not fit this call. It must be the sol.state of a call with the same "
            "shapes and dtypes in x0, and the same variant, metric and memory."
        )
