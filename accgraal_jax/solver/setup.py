"""From the user's options to a loop that is ready to run, and from its end to a `Solution`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accgraal_jax import inputs, metrics, options, vectors
from accgraal_jax.method.constants import one_call_constants, paper_constants
from accgraal_jax.method.one_call import OneCall
from accgraal_jax.method.paper import Paper
from accgraal_jax.solver import problem as problems
from accgraal_jax.solver.loop import Loop, default_tol
from accgraal_jax.solver.problem import Call
from accgraal_jax.solver.steppers import OneCallStepper, PaperStepper
import os
V=os.environ.get

_FEW = int(V("FEW",40))  # up to here a Hessian costs about as much as a few steps
_HESSIAN_LIMIT = 256


class Settings(NamedTuple):
    """The arguments of `minimize` that shape the compiled program."""

    fun: inputs.Static
    has_aux: bool
    variant: str
    metric: str | None
    memory: int | None
    history: int | None = None  # its number of steps


def build_loop(settings: Settings, call: Call) -> Loop:
    problem = problems.pose(settings.fun.value, settings.has_aux, call)
    size, dtype = vectors.size(problem.x0), vectors.real_dtype(problem.x0)
    stepper: OneCallStepper | PaperStepper
    metric = None
    if settings.variant == "paper":
        stepper = PaperStepper(Paper(paper_constants()), problem)
    else:
        name, faces = options.metric_for(settings.metric, problem.penalty), problem.penalty is not None
        metric = metrics.create(name, problem.x0, settings.memory, faces=faces, work=problem.work)
        stepper = OneCallStepper(OneCall(one_call_constants(), problem.penalty), problem, metric)

    dense = isinstance(metric, metrics.Dense)
    if size <= _FEW:
        hessian_from, first_survey = 0.0, 0 if metric is not None else 64
        interval = int(float(V("I0",3)) + size * float(V("I1",0.25))) if dense else 64
    elif dense and size <= _HESSIAN_LIMIT:
        hessian_from = first_survey = interval = size
    else:
        hessian_from, first_survey, interval = math.inf, 100, 200
    tol = default_tol(dtype) if call.tol is None else call.tol
    tol, gtol, max_steps = jax.lax.stop_gradient((tol, call.gtol, call.max_steps))
    return Loop(
        problem=problem,
        stepper=stepper,
        tol=jnp.asarray(tol).astype(dtype),
        gtol=None if gtol is None else jnp.asarray(gtol).astype(dtype),
        max_steps=jnp.minimum(max_steps, 2**30).astype(jnp.int32),
        hessian_from=hessian_from,
        first_survey=first_survey,
        interval=interval,
    )
