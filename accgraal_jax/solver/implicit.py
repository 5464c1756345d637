"""Derivatives of the solution, from the optimality condition x = prox(x - steps·∇f(x))."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Penalty, ridge
from accgraal_jax.method.segment import Point
from accgraal_jax.metrics import Dense, LimitedMemory, Metric
from accgraal_jax.solver.curvature import Operator, reduced_hessian
from accgraal_jax.solver.problem import Hoisted
from accgraal_jax.vectors import Vector, divide


def differentiable(
    smooth: Callable[[Vector], Array],
    penalty: Penalty | None,
    best: Point,
    success: Array,
    steps: Vector,
    metric: Metric,
) -> Point:
    """`best`, with its derivative in all that `smooth` and `penalty` close over.

    The rule is traced only if it is used. The value's derivative is right only without a
    penalty. `steps`, about 1/Hᵢᵢ, and `metric` precondition the linear solve.
    """
    f = Hoisted(lambda x: smooth(x).astype(best.value.dtype) + ridge(penalty, x), best.x)
    prox = Hoisted(lambda v, steps: v if penalty is None else penalty.prox(v, steps), best.x, steps)
    preconditions = penalty is None and isinstance(metric, Dense | LimitedMemory)

    @jax.custom_jvp
    def solution(data: tuple[Any, Any], found: tuple[Any, ...]) -> Point:
        return found[0]

    @solution.defjvp
    def with_tangent(primals: Any, tangents: Any) -> tuple[Point, Point]:
        (data, found), (data_dot, _) = primals, tangents
        _, success, steps, metric = found
        best = solution(data, found)  # through the rule again, for higher derivatives

        def gradient(data: Any, x: Vector) -> Vector:
            return jax.grad(f.apply, argnums=1)(data[0], x)

        def descend(data: Any) -> Vector:
            return vectors.sub(best.x, vectors.mul(steps, gradient(data, best.x)))

        def direct(data: Any) -> tuple[Array, Vector, Vector]:
            landing = prox.apply(data[1], descend(data), steps)
            return f.apply(data[0], best.x), gradient(data, best.x), landing

        value_dot, grad_dot, b = jax.jvp(direct, (data,), (data_dot,))[1]
        H = jax.linearize(lambda x: gradient(data, x), best.x)[1]
        P = jax.linearize(lambda v: prox.apply(data[1], v, steps), descend(data))[1]
        x_dot = _solve(H, P, b, steps, success, metric and metric.apply)
        return best, Point(
            x=x_dot,
            value=value_dot * jnp.where(success, 1, jnp.nan).astype(value_dot.dtype),
            grad=vectors.add_scaled(grad_dot, 1.0, H(x_dot)),
        )

    return solution((f.data, prox.data), (best, success, steps, metric if preconditions else None))


def _solve(
    H: Operator, P: Operator, b: Vector, steps: Vector, success: Array, guess: Operator | None
) -> Vector:
    """Solve (I - P + P·steps·H)d = b. NaN unless the run succeeded and the residual is small."""
    K, unit = reduced_hessian(H, P, steps), jax.tree.map(jnp.sqrt, steps)
    eps = float(jnp.finfo(vectors.real_dtype(b)).eps)

    def scaled_K(z: Vector) -> Vector:
        return vectors.mul(unit, K(vectors.mul(unit, z)))

    def scaled_guess(r: Vector) -> Vector:
        return r if guess is None else divide(guess(divide(r, unit)), unit)

    def free_solve(r: Vector) -> Vector:
        """P K⁻¹ P r, by conjugate gradients in units that give K a diagonal near 1."""
        whole, r = vectors.norm(vectors.mul(unit, r)), vectors.mul(unit, P(r))
        size = vectors.norm(r)
        rounding = 10 * eps * vectors.ratio(whole, size, 0.0)  # what P leaves of the rest of r
        r = vectors.scale(vectors.ratio(1.0, size, 0.0), r)
        most = min(10 * vectors.size(r) + 100, 20_000)
        z, _ = cg(scaled_K, r, tol=eps**0.7, atol=rounding, maxiter=most, M=scaled_guess)
        solved = vectors.norm(vectors.sub(scaled_K(z), r)) <= eps**0.35 + 2 * rounding
        return P(vectors.mul(unit, vectors.scale(jnp.where(solved, size, jnp.nan), z)))

    def correction(v: Vector) -> Vector:
        return vectors.sub(divide(v, steps), H(v))

    def guarded(term: Operator) -> Callable[[Operator, Vector], Vector]:
        def solve(_: Operator, v: Vector) -> Vector:
            d = vectors.add_scaled(
                v, jnp.where(success, 1, jnp.nan).astype(vectors.real_dtype(v)), term(v)
            )
            # A failed lane that is not being asked about must not spoil the others.
            return vectors.where(vectors.length(v) == 0, v, d)

        return solve

    return lax.custom_linear_solve(
        lambda d: vectors.sub(d, P(vectors.sub(d, vectors.mul(steps, H(d))))),
        b,
        solve=guarded(lambda v: free_solve(correction(v))),
        transpose_solve=guarded(lambda v: correction(free_solve(v))),
    )
