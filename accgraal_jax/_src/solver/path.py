"""Problems in order, each started from the last one's answer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.inputs.static import combine
from accgraal_jax._src.newton.hessian import Probed
from accgraal_jax._src.solver import arguments, batch, run
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.progress import Bar
from accgraal_jax._src.solver.run import Ending, Warm
from accgraal_jax._src.solver.solution import Solution
from accgraal_jax._src.termination.status import Status


def path(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    in_axes: Any = (None, 0),
    has_aux: bool = False,
    tol: Any = None,
    gtol: Any = None,
    max_steps: Any = 10_000,
    variant: str = "one_call",
    metric: str | None = "auto",
    memory: int | None = None,
    bounds: Any = None,
    prox: Any = None,
    equality: Any = None,
    bounds_axes: Any = None,
    prox_axes: Any = None,
    equality_axes: Any = None,
    progress: bool = False,
) -> Solution:
    """Solve problems in order, each from the point and metric of the last that succeeded.

    Order the lanes so that neighbours are alike, with penalties from strong to weak. It can be
    differentiated, and `jax.vmap` over folds gives cross-validation.

    The arguments are those of `sweep`, without its chunks and devices.

    Returns:
        A `Solution` whose fields have a leading axis of lanes. It has no `state` or `history`.

    References:
        Friedman, Hastie and Tibshirani, "Regularization Paths for Generalized Linear Models via
        Coordinate Descent", 2010, for warm starts along a path.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> lasso = ag.prox.l1(jnp.array([4.0, 2.0, 1.0]))
        >>> sols = ag.path(lambda x: (x - 3) ** 2 / 2, 0.0, prox=lasso, prox_axes=0)
        >>> print(*(f"{x:.2f}" for x in sols.x))
        0.00 1.00 2.00
    """
    settings = Settings(has_aux, variant, metric, memory)
    call = Call(x0, args, bounds, prox, equality, tol, gtol, max_steps)
    other_axes = bounds_axes, prox_axes, equality_axes
    call, axes, size = batch.traced(fun, settings, call, in_axes, other_axes)
    return arguments.run_compiled(_path, (settings, axes, size, progress), call)


def _path(options: tuple[Settings, batch.Axes, int, bool], call: Call) -> Solution:
    settings, axes, size, progress = options
    call = batch.lanes_first(call, axes)
    lanes, remainder = batch.split(call, axes)
    bar = Bar("problem", lanes.number) if progress else None

    def in_order(call: Call, width: int) -> Ending:
        lanes = batch.split(call, axes)[0]

        def begin(lane: list[Any], warm: Warm | None) -> Any:
            return run.begin(settings, combine(lanes.beside(lane), remainder), None, width, warm)

        def solve(warm: Warm, lane: list[Any]) -> tuple[Warm, Ending]:
            loop, end = run.iterate(*begin(lane, warm))
            state, success = end.walk.state, end.status <= int(Status.SMALL_GRADIENT)
            if bar is not None:
                bar.advance(jnp.minimum(end.extra_evals, 1))
            found = Warm(state.best.x, state.metric, end.probed, success)
            return vectors.where(success, found, warm), run.finish(loop, end)[0]

        first = begin(jax.tree.map(lambda array: array[0], lanes.mapped), None)[0]
        x = first.start.x
        cold = follow(Warm(x, first.metric, Probed.blank(x), jnp.bool(False)), x)
        return lax.scan(solve, cold, lanes.mapped)[1]

    endings = run.in_step(in_order, call, size)
    results, rest = batch.conclude_all(settings, lanes, remainder, endings, width=1)
    if bar is not None:
        bar.close(jnp.sum(endings.status))
    return combine(results, rest.value)
