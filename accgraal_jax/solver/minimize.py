"""The solver: one call, one compiled loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accgraal_jax import binding, inputs
from accgraal_jax.layout import Layout
from accgraal_jax.method.constants import known
from accgraal_jax.solver import arguments, outcome
from accgraal_jax.solver.loop import Loop
from accgraal_jax.solver.problem import Call, follow
from accgraal_jax.solver.progress import Bar
from accgraal_jax.solver.setup import Settings, build_loop
from accgraal_jax.solver.solution import HISTORY_LIMIT, History, Solution
from accgraal_jax.solver.state import Run, SolverState


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    has_aux: bool = False,
    tol: Any = None,
    gtol: Any = None,
    max_steps: Any = 10_000,
    variant: str = "one_call",
    metric: str | None = "auto",
    memory: int | None = None,
    bounds: Any = None,
    prox: Any = None,
    state: SolverState | None = None,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimise a convex `fun(x, *args)`, plus an optional penalty, from x0.

    It compiles once for each objective and set of shapes, and works under `jax.jit`, `jax.vmap`
    and `jax.grad`. A run that fails does not raise: check `sol.success`.

    Args:
        fun: Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        x0: Any pytree. Its floating-point leaves are the unknowns.
        args: Further arguments of `fun`. Pass data here, so that new data reuses the program.
        has_aux: Whether `fun` returns auxiliary output.
        tol: The relative accuracy wanted in x. Default 1e-6 in float64, 3e-4 in float32.
            Above 0.01 it counts as 0.01.
        gtol: Also stop when the gradient's 2-norm falls to this.
        max_steps: The most steps for this call.
        variant: `"one_call"`, or `"paper"` for Algorithm 1 of Borodich and Kovalev (2026).
        metric: `"auto"`, `"dense"`, `"limited_memory"`, `"diagonal"` or None.
        memory: The pairs that the limited-memory metric keeps. By default 1 to 64, by the
            objective's cost.
        bounds: `(lower, upper)`. Each is None, a scalar, an array or a pytree prefix of x0.
        prox: A penalty from `accgraal_jax.prox`, or a projection such as those of
            `optax.projections`.
        state: `sol.state` from an earlier call, to continue from. x0 then gives only the
            structure and scale. The objective may have changed.
        history: Whether to record each step in `sol.history`.
        progress: Whether to show a tqdm bar.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> sol = ag.minimize(lambda x, c: jnp.sum(jnp.cosh(x - c)), [0, 0], args=([1, 2],))
        >>> print(sol.success, *(f"{x:.2f}" for x in sol.x))
        True 1.00 2.00
    """
    settings = Settings(inputs.Static(fun), has_aux, variant, metric, memory)
    call = arguments.tidy(settings, Call(x0, args, bounds, prox, tol, gtol, max_steps, state))
    if call.bounds is not None:
        binding.check_order(call.bounds, Layout(call.x0, "x0"))
    if history and not (known(max_steps) and max_steps <= HISTORY_LIMIT):
        raise ValueError(
            f"history=True allocates max_steps entries, so max_steps must be a plain number of "
            f"at most {HISTORY_LIMIT:,}. Got {max_steps}."
        )
    return arguments.run_compiled(
        _solve, (settings, int(max_steps) if history else None, progress), call
    )


def _solve(options: tuple[Settings, int | None, bool], call: Call) -> Solution:
    settings, history_steps, progress = options
    loop = build_loop(settings, call)
    run = loop.start(
        None if history_steps is None else History.blank(history_steps, loop.judge.tol.dtype)
    )
    if call.state is not None:
        run = loop.resume(_check_state(call.state, run.state), run)
    step = _with_bar(loop, bar := Bar("step")) if progress else loop.round
    run = lax.while_loop(loop.is_active, step, follow(run, loop.problem.x0))
    if progress:
        bar.close(run.steps)
    ending = outcome.summarise(run, loop.problem.penalty)
    solution = outcome.conclude(settings, call, ending, run.state.method.metric)
    return solution.replace(state=loop.save(run), history=run.history)


def _with_bar(loop: Loop, bar: Bar) -> Callable[[Run], Run]:
    def step(run: Run) -> Run:
        new = loop.round(run, most_steps=10)
        bar.advance(new.steps - run.steps.clip(0), value=new.state.method.best.value)
        return new

    return step


def _check_state(saved: Any, fresh: SolverState) -> SolverState:
    def types(state: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(state)
        return structure, *((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)

    if not isinstance(saved, SolverState) or types(saved) != types(fresh):
        raise ValueError(
            "state does not fit this call. It must be the sol.state of a call with the same "
            "shapes and dtypes in x0, and the same variant, metric and memory."
        )
    return lax.stop_gradient(saved)
