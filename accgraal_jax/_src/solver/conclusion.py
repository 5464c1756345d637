"""From the end of a run to a `Solution` that is differentiable in the user's inputs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from accgraal_jax._src import precision, vectors
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.inputs.static import Static, combine, partition
from accgraal_jax._src.method.penalty import Penalty, ridge
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.solver import implicit, run
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.run import Ending
from accgraal_jax._src.solver.solution import Solution
from accgraal_jax._src.termination.status import Status
from accgraal_jax._src.vectors import Vector

Report = tuple[Vector, list[Any], Static]  # x, and the partition of (x, value, grad, aux)


def conclude_whole(settings: Settings, call: Call, finish: run.Finish) -> Solution:
    """With the state and the history."""
    ending, state, history = finish
    solution = conclude(settings, call, ending, state.method.metric)
    return solution.replace(state=state, history=history)


def conclude(settings: Settings, call: Call, ending: Ending, metric: Metric = None) -> Solution:
    arrays, remainder = partition(call._replace(state=None, carry=None))
    _, results, rest = _report(settings, remainder, arrays, ending, metric)
    x, value, grad, aux = combine(results, rest.value)
    return Solution(
        x=x,
        value=value,
        grad=grad,
        aux=aux,
        status=ending.status,
        error=ending.error,
        unique=ending.unique,
        num_steps=ending.steps,
        num_evals=ending.evals + int(settings.has_aux or Layout(call.x0, "x0").narrow),
        num_hvps=ending.products,
        state=None,
        history=None,
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _report(
    settings: Settings, remainder: Hashable, arrays: list[Any], ending: Ending, metric: Metric
) -> Report:
    call, best = combine(arrays, remainder), ending.best
    layout = Layout(call.x0, "x0")
    if settings.has_aux or layout.narrow:
        fields = _evaluate(call, best.x)
    else:
        grad, penalty = best.grad, call.penalty(layout)
        if penalty is not None and penalty.l2 is not None:
            grad = vectors.sub(grad, vectors.mul(penalty.l2, best.x))
        fields = layout.unpack(best.x), best.value, layout.unpack(grad, gradient=True), None
    results, rest = partition(fields)
    return best.x, results, Static(rest)


def _evaluate(call: Call, x: Vector, x_for_value: Vector = None) -> tuple[Any, ...]:
    layout = Layout(call.x0, "x0")
    objective, penalty = call.objective(layout), call.penalty(layout)
    x = layout.pack(layout.unpack(x, cast=True))  # rounded to the leaves' own dtypes
    (value, aux), grad = jax.value_and_grad(objective, has_aux=True)(x)
    if penalty is not None:
        value = value.astype(layout.dtype) + penalty.value(x) + ridge(penalty, x)
    elif x_for_value is not None:
        value = objective(x_for_value)[0]
    grad = layout.unpack(grad, cast=True, gradient=True)
    return layout.unpack(x, cast=True), value.astype(layout.dtype), grad, aux


@functools.partial(_report.defjvp, symbolic_zeros=True)
def _report_jvp(
    settings: Settings, remainder: Hashable, primals: Any, tangents: Any
) -> tuple[Report, Report]:
    """Traced only if it is used."""
    arrays, ending, metric = primals
    moving = {i: dot for i, dot in enumerate(tangents[0]) if not isinstance(dot, SymbolicZero)}

    def call_with(data: dict[int, Any]) -> Call:
        return combine([data.get(i, array) for i, array in enumerate(arrays)], remainder)

    def pose(data: dict[int, Any]) -> tuple[Callable[[Vector], Array], Penalty | None]:
        call = call_with(data)
        objective, penalty = call.objective(layout), call.penalty(layout)
        return lambda x: objective(x)[0].astype(layout.dtype) + ridge(penalty, x), penalty

    def report(data: dict[int, Any], moved: Vector) -> Report:
        # With no penalty the value does not move with x, so a singular Hessian cannot harm it.
        return moved, partition(_evaluate(call_with(data), moved, x))[0], output[2]

    call, data = call_with({}), {i: arrays[i] for i in moving}
    layout = Layout(call.x0, "x0")
    success = ending.status <= int(Status.SMALL_GRADIENT)
    with precision.highest():
        output = _report(settings, remainder, *primals)
        if call.gtol is not None and call.penalty(layout) is not None:
            # A small gradient does not settle which entries are zero or on a bound. The test does.
            start = layout.unpack(ending.best.x, cast=True)
            finish = call._replace(x0=start, tol=None, gtol=None, max_steps=10_000.0)
            ending = run.solve(settings, finish)[0]
            success &= ending.status == int(Status.SUCCESS)
        x = _report(settings, remainder, arrays, ending, metric)[0]  # for higher derivatives

        # A failed lane may hold NaN anywhere, so its derivative is cut off at the inputs.
        data_dot = {i: jnp.where(success, dot, 0) for i, dot in moving.items()}
        x_dot = implicit.tangent(pose, data, data_dot, x, ending.scaling, metric, success)
        dots = jax.jvp(report, (data, x), (data_dot, x_dot))[1]
    seed = sum(jnp.sum(dot).real.astype(layout.dtype) for dot in moving.values())

    def mark_failure(dot: Any, like: Any) -> Any:
        if not jnp.issubdtype(dot.dtype, jnp.inexact) or not moving:
            return dot
        return dot + implicit.nan_unless(success, jnp.asarray(seed), jnp.asarray(like))

    return output, jax.tree.map(mark_failure, dots, output)
