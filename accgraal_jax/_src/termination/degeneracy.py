"""Flat directions that run through an entry which only rounding holds at its limit."""

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Separable
from accgraal_jax._src.newton import krylov
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.estimate import Estimate
from accgraal_jax._src.termination.landing import scaled_multipliers
from accgraal_jax._src.vectors import Vector, largest, mul


def free_barely_held(
    problem: Problem, H: Operator, found: Estimate, converged: Array, age: Array
) -> Estimate:
    """Withdraw `unique` if the second-order sufficient condition fails.

    Without strict complementarity, curvature among the free entries is not enough: the probe is
    repeated with those whose multiplier is lost in rounding, such as a lasso's duplicated column.
    """
    if not isinstance(problem.penalty, Separable):
        return found
    u, dtype = found.scaling, found.error.dtype
    slack, rounding = scaled_multipliers(problem.penalty, found.end, u)
    movable = jax.tree.map(lambda s: (s <= rounding).astype(s.dtype), slack)
    wanted = converged & found.unique & (largest(mul(movable, found.held)) > 0)

    def K(z: Vector) -> Vector:
        return mul(movable, mul(u, H(mul(u, z))))

    start = mul(movable, vectors.random_signs(u, 16 * age))
    budget = jnp.where(wanted, c.budget(age), 0)
    task = krylov.Task(start, vectors.scale(1 / c.MISS_ODDS, movable), budget, True)
    probe = krylov.solve(K, lambda r: r, task, c.flat_curvature(dtype, problem.has_hessian))
    curved = ~probe.flat & (c.eps(dtype) * probe.gain <= c.NEARLY_FLAT)
    return found._replace(unique=found.unique & curved, products=found.products + probe.products)
