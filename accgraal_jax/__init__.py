"""Accelerated GRAAL for JAX: convex minimisation with no tuning and no line search."""

from accgraal_jax import prox, saved
from accgraal_jax._src.host import scipy_method
from accgraal_jax._src.inference import covariance, standard_errors
from accgraal_jax._src.plotting import plot
from accgraal_jax._src.readout import Info, best_params, info
from accgraal_jax._src.solver.minimize import minimize
from accgraal_jax._src.solver.path import path
from accgraal_jax._src.solver.solution import History, Solution, Step
from accgraal_jax._src.solver.sweep import sweep
from accgraal_jax._src.termination.status import Status
from accgraal_jax._src.transform import accgraal

__all__ = [
    "History",
    "Info",
    "Solution",
    "Status",
    "Step",
    "accgraal",
    "best_params",
    "covariance",
    "info",
    "minimize",
    "path",
    "plot",
    "prox",
    "saved",
    "scipy_method",
    "standard_errors",
    "sweep",
]
