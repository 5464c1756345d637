"""From the end of a run to the user's `Solution`."""

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import binding, vectors
from accgraal_jax.layout import Layout
from accgraal_jax.method.penalty import Penalty, Separable, ridge
from accgraal_jax.method.segment import Point
from accgraal_jax.metrics import Metric
from accgraal_jax.records import Record
from accgraal_jax.solver import implicit
from accgraal_jax.solver.problem import Call, objective
from accgraal_jax.solver.setup import Settings
from accgraal_jax.solver.solution import Solution
from accgraal_jax.solver.state import Run
from accgraal_jax.solver.status import Status
from accgraal_jax.vectors import Vector


class Outcome(Record):
    """The part of a run that outlives it."""

    best: Point
    step_sizes: Vector  # about 1/Hᵢᵢ
    status: Array
    steps: Array
    evals: Array
    products: Array


def summarise(run: Run, penalty: Penalty | None) -> Outcome:
    state = run.state
    best, metric, unit = state.method.best, state.method.metric, state.monitor.unit
    step_sizes = vectors.mul(unit, unit) if metric is None else metric.diagonal
    if penalty is not None:
        step_sizes = penalty.admit(step_sizes)
        exact = _snap(penalty, best, penalty.admit(vectors.mul(unit, unit)))
        best = best.replace(x=vectors.where(state.status <= Status.SMALL_GRADIENT, exact, best.x))
    return Outcome(
        best=best,
        step_sizes=step_sizes,
        status=state.status,
        steps=jnp.maximum(run.steps, 0),
        evals=run.evals,
        products=run.products,
    )


def _snap(penalty: Penalty, best: Point, steps: Vector) -> Vector:
    """Finish on a prox step, so that zeros and active bounds are exact."""
    landing = penalty.prox(vectors.sub(best.x, vectors.mul(steps, best.grad)), steps)
    if not isinstance(penalty, Separable):
        return landing

    def pick(x: Array, p: Array, l1: Array, lower: Array, upper: Array) -> Array:
        return jnp.where(((p == 0) & (l1 > 0)) | (p == lower) | (p == upper), p, x)

    return jax.tree.map(pick, best.x, landing, penalty.l1, penalty.lower, penalty.upper)


def conclude(settings: Settings, call: Call, outcome: Outcome, metric: Metric = None) -> Solution:
    """The solution in the user's terms, differentiable in the user's inputs."""
    layout = Layout(call.x0, "x0")
    evaluate = objective(settings.fun.value, settings.has_aux, call, layout)
    penalty = binding.bind(call.bounds, call.prox, layout)
    success = outcome.status <= int(Status.SMALL_GRADIENT)
    best = implicit.differentiable(
        lambda x: evaluate(x)[0], penalty, outcome.best, success, outcome.step_sizes, metric
    )
    x, value, grad, aux = best.x, best.value, best.grad, None
    moved = penalty is not None or layout.narrow
    if moved:  # by the last prox step, or by rounding to the leaves' own dtypes
        x = layout.pack(layout.unpack(x, cast=True))
        (value, aux), grad = jax.value_and_grad(evaluate, has_aux=True)(x)
        value = value.astype(layout.dtype) + (
            0 if penalty is None else penalty.value(x) + ridge(penalty, x)
        )
    elif settings.has_aux:
        aux = evaluate(x)[1]
    return Solution(
        x=layout.unpack(x, cast=True),
        value=value,
        grad=layout.unpack(grad, cast=True, gradient=True),
        aux=aux,
        status=outcome.status,
        num_steps=outcome.steps,
        num_evals=outcome.evals + int(moved or settings.has_aux),
        num_hvps=outcome.products,
        state=None,
        history=None,
    )
