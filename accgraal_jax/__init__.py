"""Accelerated GRAAL for JAX: convex minimisation with no tuning and no line search."""

from accgraal_jax import prox
from accgraal_jax.plotting import plot
from accgraal_jax.solver.minimize import minimize
from accgraal_jax.solver.solution import History, Solution
from accgraal_jax.solver.status import Status
from accgraal_jax.solver.sweep import sweep
from accgraal_jax.transform import accgraal, best_params

__all__ = [
    "History",
    "Solution",
    "Status",
    "accgraal",
    "best_params",
    "minimize",
    "plot",
    "prox",
    "sweep",
]
