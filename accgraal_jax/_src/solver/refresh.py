"""A look at the Hessian between rounds of steps, for the metric and the termination test."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import only_if
from accgraal_jax._src.method.one_call import OneCall, OneCallState
from accgraal_jax._src.method.penalty import Coupled, Penalty
from accgraal_jax._src.metric import Dense
from accgraal_jax._src.newton import hessian
from accgraal_jax._src.newton.inversion import invert
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination.decision import Curvature
from accgraal_jax._src.vectors import Vector

_MOST_UNKNOWNS = 256  # for a Hessian as a matrix
# A Hessian's cost, in steps, up to which it is worth having
_FROM_THE_START = 8
_FOR_EVERY_TEST = 40


@dataclass(frozen=True)
class Refresher:
    problem: Problem
    method: OneCall

    @property
    def cost(self) -> float:
        """Of the Hessian as a matrix, in steps."""
        size = vectors.size(self.problem.x0)
        possible = self.problem.has_hessian and size <= _MOST_UNKNOWNS
        return self.problem.work.hessian_cost(size) if possible else float("inf")

    def feeds(self, state: OneCallState) -> bool:
        """Whether the metric is to be the inverse Hessian, once the steps have cost as much."""
        return isinstance(state.metric, Dense) and self.cost < float("inf")

    def opens(self, state: OneCallState) -> bool:
        """Whether to look before the first step. A coupled prox learns its metric no other way."""
        penalty = self.problem.penalty
        if isinstance(penalty, Coupled):
            return state.metric is not None and not penalty.is_custom
        return self.feeds(state) and self.cost <= _FROM_THE_START

    @property
    def is_exact(self) -> bool:
        """Whether every look forms the Hessian."""
        return self.cost <= _FOR_EVERY_TEST

    def refresh(
        self, state: OneCallState, u: Vector, age: Array, affordable: Array
    ) -> tuple[OneCallState, Curvature, Array]:
        """Also returns the products made. `u` is the last Jacobi scaling."""
        problem, x, size = self.problem, state.best.x, vectors.size(state.best.x)
        H, slope = problem.expand(x)[1], self.method.subgradient(state.best)
        coupled = isinstance(problem.penalty, Coupled)

        def inverse(matrix: Array, u: Vector) -> Dense:
            return Dense(diagonal=vectors.mul(u, u), matrix=invert(matrix, vectors.ravel(u)))

        if self.is_exact:
            matrix = hessian.matrix(H, x, problem.work)
            D = hessian.diagonal_of(matrix, x)
            u = hessian.jacobi_scaling(D, x, slope, u)
            newton = None if coupled else inverse(matrix, u)
            state = (
                _adopt(state, newton) if self.feeds(state) else _rescale(state, u, problem.penalty)
            )
            return state, Curvature(H, D, u, newton), jnp.int32(size)

        guess = u if state.metric is None else jax.tree.map(jnp.sqrt, state.metric.diagonal)
        D = hessian.estimate_diagonal(H, guess, 16 * age + 1)
        u = hessian.jacobi_scaling(D, x, slope, guess)
        state, products = _rescale(state, u, problem.penalty), jnp.int32(hessian.PROBES)
        if self.feeds(state):

            def form(state: OneCallState) -> OneCallState:
                matrix = hessian.matrix(H, state.best.x, problem.work)
                exact = hessian.jacobi_scaling(hessian.diagonal_of(matrix, x), x, slope, u)
                return _adopt(state, inverse(matrix, exact))

            state, products = (
                only_if(affordable, form, state),
                products + jnp.where(affordable, size, 0),
            )
        return state, Curvature(H, D, u, None if coupled else state.metric), products


def _adopt(state: OneCallState, metric: Dense | None) -> OneCallState:
    """Take the inverse Hessian as the metric."""
    assert metric is not None
    # While the metric's size was a guess, so was the radius.
    far = 1e3 * jnp.maximum(1, vectors.norm1(state.best.x))
    radius = jnp.where(
        state.trust.step != 1, jnp.maximum(state.trust.radius, far), state.trust.radius
    )
    trust = state.trust.replace(step=jnp.ones_like(radius), radius=radius)
    sound = jnp.isfinite(jnp.sum(metric.matrix))
    return vectors.where(sound, state.replace(metric=metric, trust=trust), state)


def _rescale(state: OneCallState, u: Vector, penalty: Penalty | None) -> OneCallState:
    """Give the metric the Jacobi scaling: whole if it has learned nothing, or else as a hint."""
    if state.metric is None:
        return state
    jacobi = vectors.mul(u, u)
    unscaled = state.trust.step != 1
    metric = vectors.where(unscaled, state.metric.reset(jacobi), state.metric.revise(jacobi))
    trust = state.trust.replace(step=jnp.ones_like(state.trust.step))
    epoch = state.epoch
    if isinstance(penalty, Coupled):  # the epoch runs in this metric, so it ends if that changes
        changed = vectors.norm1(vectors.sub(metric.diagonal, state.metric.diagonal)) > 0
        changed &= not penalty.is_custom
        eta = jnp.where(changed & unscaled, 1 / vectors.size(u) ** 0.5, epoch.eta)
        epoch = epoch.replace(eta=eta, H=jnp.where(changed, 0, epoch.H))
    return state.replace(metric=metric, trust=trust, epoch=epoch)
