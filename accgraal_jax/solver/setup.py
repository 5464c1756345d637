"""From the user's options to a loop that is ready to run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from accgraal_jax import inputs, metrics, options, vectors
from accgraal_jax.method.constants import one_call_constants, paper_constants
from accgraal_jax.method.one_call import OneCall
from accgraal_jax.method.paper import Paper
from accgraal_jax.solver import problem as problems
from accgraal_jax.solver.hessian_survey import CHEAP, HESSIAN_LIMIT, hessian_cost
from accgraal_jax.solver.loop import Loop
from accgraal_jax.solver.problem import Call
from accgraal_jax.solver.steppers import OneCallStepper, PaperStepper
from accgraal_jax.solver.verdict import LOOSEST_TOL, Hessians, Judge, default_tol

_SEED_COST = 8  # steps; a Hessian this cheap is worth having from the start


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
        metric = metrics.create(
            name, problem.x0, settings.memory, faces=faces, work=problem.work.total / size
        )
        stepper = OneCallStepper(OneCall(one_call_constants(), problem.penalty), problem, metric)

    cost = hessian_cost(problem)
    hessians = Hessians.ALL if cost <= CHEAP else Hessians.ROUTINE
    hessians = hessians if size <= HESSIAN_LIMIT else Hessians.NONE
    seeded = metric is not None and hessians is Hessians.ALL and cost <= _SEED_COST
    # Where the metric can use a Hessian, form one whenever the steps have cost about as much.
    uses_hessian = isinstance(metric, metrics.Dense) and hessians is not Hessians.NONE
    interval = int(2 + 0.8 * cost) if uses_hessian else 100
    patience = 50 if uses_hessian else 1000 if settings.variant == "paper" else 300
    tol = default_tol(dtype) if call.tol is None else call.tol
    tol, gtol, max_steps = jax.lax.stop_gradient((tol, call.gtol, call.max_steps))
    tol = jnp.clip(jnp.asarray(tol).astype(dtype), jnp.finfo(dtype).tiny, LOOSEST_TOL)
    return Loop(
        problem=problem,
        stepper=stepper,
        judge=Judge(problem, tol, hessians, uses_hessian, patience),
        gtol=None if gtol is None else jnp.asarray(gtol).astype(dtype),
        max_steps=jnp.minimum(max_steps, 2**30).astype(jnp.int32),
        first_survey=0 if seeded else interval,
        interval=interval,
    )
