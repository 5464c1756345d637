"""From the user's options to a loop that is ready to run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from accgraal_jax import inputs, metrics, options, vectors
from accgraal_jax.method.constants import one_call_constants, paper_constants
from accgraal_jax.method.one_call import OneCall
from accgraal_jax.method.paper import Paper
from accgraal_jax.solver import problem as problems
from accgraal_jax.solver.hessian_survey import FEW, HESSIAN_LIMIT
from accgraal_jax.solver.loop import Loop
from accgraal_jax.solver.problem import Call
from accgraal_jax.solver.steppers import OneCallStepper, PaperStepper
from accgraal_jax.solver.verdict import ROUGH, Judge, default_tol


class Settings(NamedTuple):
    """The arguments of `minimize` that shape the compiled program."""

    fun: inputs.Static
    has_aux: bool
    variant: str
    metric: str | None
    memory: int | None


def build_loop(settings: Settings, call: Call) -> Loop:
    problem = problems.pose(settings.fun.value, settings.has_aux, call)
    size, dtype = vectors.size(problem.x0), vectors.real_dtype(problem.x0)
    stepper: OneCallStepper | PaperStepper
    metric = None
    if settings.variant == "paper":
        stepper = PaperStepper(Paper(paper_constants()), problem)
    else:
        name = options.metric_for(settings.metric, problem.penalty)
        faces = problem.penalty is not None
        metric = metrics.create(name, problem.x0, settings.memory, faces=faces, work=problem.work)
        stepper = OneCallStepper(OneCall(one_call_constants(), problem.penalty), problem, metric)

    # Where the metric can use a Hessian, survey as soon as a stage has cost about as much.
    uses_hessian = isinstance(metric, metrics.Dense) and size <= HESSIAN_LIMIT
    interval = 4 + size // 4 if uses_hessian else 100
    patience = 50 if uses_hessian else 1000 if settings.variant == "paper" else 300
    tol = default_tol(dtype) if call.tol is None else call.tol
    tol, gtol, max_steps = jax.lax.stop_gradient((tol, call.gtol, call.max_steps))
    tol = jnp.maximum(jnp.asarray(tol).astype(dtype), jnp.finfo(dtype).tiny)
    return Loop(
        problem=problem,
        stepper=stepper,
        judge=Judge(problem, tol, call.tol is None or tol <= ROUGH, patience),
        gtol=None if gtol is None else jnp.asarray(gtol).astype(dtype),
        max_steps=jnp.minimum(max_steps, 2**30).astype(jnp.int32),
        first_survey=0 if metric is not None and size <= FEW else interval,
        interval=interval,
    )
