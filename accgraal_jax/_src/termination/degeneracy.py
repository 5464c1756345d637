"""Flat directions that run through an entry which only rounding holds at its limit."""

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Penalty, Separable
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton import krylov
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.vectors import Vector, largest, mul


def is_isolated(
    penalty: Penalty | None,
    here: NewtonSystem,
    H: Operator,
    end: Point,
    probe: krylov.Task,
    flat_curvature: float,
) -> tuple[Array, Array]:
    """The second-order sufficient condition, and the products made.

    Without strict complementarity, curvature among the free entries is not enough: the probe is
    repeated with those whose multiplier is lost in rounding, such as a lasso's duplicated column.
    """
    if not isinstance(penalty, Separable):
        return jnp.bool(True), jnp.int32(0)
    u, eps = here.scaling, c.eps(end.value.dtype)
    rounding = c.NOISE_MARGIN * eps * largest(vectors.divide(end.x, u))
    slack = mul(u, penalty.multipliers(end.x, end.grad))
    movable = jax.tree.map(lambda s: (s <= rounding).astype(s.dtype), slack)
    degenerate = largest(vectors.sub(movable, here.free(movable))) > 0

    def K(z: Vector) -> Vector:
        return mul(movable, mul(u, H(mul(u, z))))

    task = probe._replace(start=mul(movable, probe.start), budget=degenerate * probe.budget)
    solved = krylov.solve(K, lambda r: r, task, flat_curvature)
    return ~degenerate | ~solved.flat & (eps * solved.gain <= c.NEARLY_FLAT), solved.products
