"""Derivatives of the solution, from the optimality condition x = prox(x - steps·∇f(x))."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method.penalty import Penalty, ridge
from accgraal_jax.metrics import Dense, LimitedMemory, Metric
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.problem import Hoisted
from accgraal_jax.vectors import Vector


def differentiable(
    smooth: Callable[[Vector], Array],
    penalty: Penalty | None,
    x: Vector,
    success: Array,
    unit: Vector,
    metric: Metric,
) -> Vector:
    """x itself, with its derivative with respect to all that `smooth` and `penalty` close over.

    The rule is traced only if it is used. `unit` and `metric` precondition its linear solve.
    """
    steps = vectors.mul(unit, unit)
    steps = steps if penalty is None else penalty.admit(steps)
    f = Hoisted(lambda x: smooth(x) + ridge(penalty, x), x)
    prox = Hoisted(lambda v, steps: v if penalty is None else penalty.prox(v, steps), x, steps)

    @jax.custom_jvp
    def solution(data: tuple[Any, Any], found: tuple[Any, ...]) -> Vector:
        return found[0]

    @solution.defjvp
    def tangent(primals: Any, tangents: Any) -> tuple[Vector, Vector]:
        data, found = primals
        _, success, steps, metric = found
        x = solution(data, found)  # through the rule again, for higher derivatives

        def descend(x: Vector, data: Any) -> Vector:
            return vectors.sub(x, vectors.mul(steps, jax.grad(lambda x: f.apply(data[0], x))(x)))

        def land(v: Vector, data: Any) -> Vector:
            return prox.apply(data[1], v, steps)

        def mapped(x: Vector, data: Any) -> Vector:
            return land(descend(x, data), data)

        _, b = jax.jvp(lambda data: mapped(x, data), (data,), (tangents[0],))
        _, H = jax.linearize(jax.grad(lambda x: f.apply(data[0], x)), x)
        _, P = jax.linearize(lambda v: land(v, data), descend(x, data))
        return x, _solve(H, P, b, steps, success, metric if penalty is None else None)

    return solution((f.data, prox.data), (x, success, steps, metric))
