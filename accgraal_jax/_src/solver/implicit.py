"""The derivative of the minimiser, from the optimality condition x = prox(x - steps·∇f(x))."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.penalty import Coupled, Penalty
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton import krylov, linearisation
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.newton.system import reduced_hessian
from accgraal_jax._src.termination import constants
from accgraal_jax._src.vectors import Vector, divide, mul

Pose = Callable[[Any], tuple[Callable[[Vector], Array], Penalty | None]]


def tangent(
    pose: Pose, data: Any, data_dot: Any, x: Vector, scaling: Vector, metric: Metric, wanted: Array
) -> Vector:
    """How the minimiser x of the f and h that `pose(data)` gives moves with the data.

    It is NaN where the linear solve fails. `scaling` and `metric` precondition that.
    """
    f, penalty = pose(data)
    steps = mul(scaling, scaling) if penalty is None else penalty.admit(mul(scaling, scaling))

    def descend(f: Callable[[Vector], Array]) -> Vector:
        return vectors.sub(x, mul(steps, jax.grad(f)(x)))

    def prox(penalty: Penalty | None, v: Vector) -> Vector:
        return v if penalty is None else penalty.prox(v, steps)

    def fixed_point_map(data: Any) -> Vector:
        f, penalty = pose(data)
        return prox(penalty, descend(f))

    b = jax.jvp(fixed_point_map, (data,), (data_dot,))[1]
    H, v = jax.linearize(jax.grad(f), x)[1], descend(f)
    landing, P = jax.linearize(lambda v: prox(penalty, v), v)
    right: Array | bool = True
    if isinstance(penalty, Coupled) and penalty.is_custom:
        right = linearisation.is_right(lambda v: prox(penalty, v), v, landing)
    u = jax.tree.map(jnp.sqrt, steps)
    return _solve(H, P, b, u, metric if penalty is None else None, wanted, right)


def _solve(
    H: Operator, P: Operator, b: Vector, u: Vector, metric: Metric, wanted: Array, right: Any
) -> Vector:
    """Solve (I - P + P·u²·H)d = b, or its transpose."""
    (K, free), dtype = reduced_hessian(H, P, u), vectors.real_dtype(b)
    eps, most = constants.eps(dtype), min(10 * vectors.size(b) + 100, 20_000)

    def M(r: Vector) -> Vector:
        return r if metric is None else divide(metric.apply(divide(r, u)), u)

    def free_solve(whole: Vector) -> Vector:
        """P K⁻¹ P, in the scaled variables."""
        r = free(mul(u, whole))
        size, start = vectors.norm(r), M(r)
        rounding = 10 * eps * vectors.norm(mul(u, whole))  # what P leaves of the rest
        accuracy = (eps**0.7 + vectors.ratio(rounding, size, 0.0)) * vectors.largest(start)
        weights = jax.tree.map(lambda u: 0 * u + vectors.ratio(1.0, accuracy, 0.0), u)
        budget = jnp.where(wanted, most, 0)
        z = krylov.solve(
            K, M, krylov.Task(start, weights, budget), constants.flat_curvature(dtype)
        ).solution
        solved = vectors.norm(vectors.sub(K(z), r)) <= eps**0.35 * size + 2 * rounding
        return vectors.scale(jnp.where(solved & right, 1, jnp.nan).astype(dtype), mul(u, free(z)))

    def correction(v: Vector) -> Vector:
        return vectors.sub(divide(v, mul(u, u)), H(v))

    def solver(term: Operator) -> Callable[[Operator, Vector], Vector]:
        # What is not asked about must not spoil the rest.
        return lambda _, v: vectors.where(
            vectors.norm1(v) == 0, v, vectors.add_scaled(v, 1.0, term(v))
        )

    return lax.custom_linear_solve(
        lambda d: vectors.sub(d, P(vectors.sub(d, mul(mul(u, u), H(d))))),
        b,
        solve=solver(lambda v: free_solve(correction(v))),
        transpose_solve=solver(lambda v: correction(free_solve(v))),
    )


def nan_unless(success: Array, seed: Array, like: Array) -> Array:
    """A tangent that is zero after a success, and NaN otherwise unless it is masked."""

    def spoil(keeps: Array, v: Array) -> Array:
        return jnp.where(keeps, jnp.zeros_like(v), jnp.nan)

    return lax.custom_linear_solve(
        lambda v: v,
        seed.astype(like.dtype) * jnp.ones_like(like),
        solve=lambda _, v: spoil(success, v),
        transpose_solve=lambda _, v: spoil(success | (v == 0), v),
    )
