"""Accelerated GRAAL for JAX: convex minimisation with no tuning and no line search."""

from accgraal_jax import prox, saved
from accgraal_jax._src.plotting import plot
from accgraal_jax._src.solver.minimize import minimize
from accgraal_jax._src.solver.solution import History, Solution, Step
from accgraal_jax._src.solver.sweep import sweep
from accgraal_jax._src.termination.status import Status
from accgraal_jax._src.transform import accgraal, best_params

__all__ = [
    "History",
    "Solution",
    "Status",
    "Step",
    "accgraal",
    "best_params",
    "minimize",
    "plot",
    "prox",
    "saved",
    "sweep",
]
