"""A look at the Hessian between rounds of steps, for the metric and the termination test."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import only_if
from accgraal_jax._src.method.one_call import OneCall, OneCallState
from accgraal_jax._src.method.penalty import Coupled, Penalty, Separable, is_held
from accgraal_jax._src.metric import Dense, Diagonal, Factored, LimitedMemory, Metric
from accgraal_jax._src.newton import hessian
from accgraal_jax._src.newton.cancellation import Cancelled
from accgraal_jax._src.newton.hessian import Probed
from accgraal_jax._src.newton.inversion import factorise, invert
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.vectors import Vector

_MOST_INVERTED = 256  # unknowns, for the dense metric to become the inverse Hessian
_ALWAYS_FACTORED, _MOST_FACTORED = 1024, 4096  # between them, only if the objective is as large
# A Hessian's cost, in steps, up to which it is worth having
_FROM_THE_START = 8
_FOR_EVERY_TEST = 30


def with_room_for_a_factor(problem: Problem, metric: Metric) -> Metric:
    size = vectors.size(problem.x0)
    fits = size <= min(max(_ALWAYS_FACTORED, problem.work.total**0.5), _MOST_FACTORED)
    if isinstance(metric, LimitedMemory) and problem.has_hessian and problem.lanes == 1 and fits:
        return Factored.around(metric)
    return metric


class Look(NamedTuple):
    state: OneCallState
    diagonal: Vector
    scaling: Vector  # Jacobi's


@dataclass(frozen=True)
class Refresher:
    problem: Problem
    method: OneCall
    kind: type  # of the metric
    cancelled: Cancelled  # at the start

    @property
    def has_metric(self) -> bool:
        return self.kind is not type(None)

    @property
    def cost(self) -> float:
        """Of the Hessian as a matrix, in steps."""
        size, factored = vectors.size(self.problem.x0), self.kind is Factored
        possible = factored or (self.problem.has_hessian and size <= _MOST_INVERTED)
        cost = self.problem.work.hessian_cost(size, not factored, self.problem.lanes)
        return cost if possible else float("inf")

    @property
    def feeds(self) -> bool:
        """Whether the metric is to be the inverse Hessian, once the steps have cost as much."""
        return self.kind in (Dense, Factored) and self.cost < float("inf")

    def opens(self, x_norm: Array) -> Array | bool:
        """Whether to look before the first step. A coupled prox learns its metric no other way."""
        penalty = self.problem.penalty
        if isinstance(penalty, Coupled):
            return self.kind is Diagonal and not penalty.is_custom
        # A start other than zero is likely to be near the answer, where its Hessian will last.
        lasts = self.problem.is_quadratic | (x_norm > 0)
        return self.feeds & ((self.cost <= _FROM_THE_START) | (self.is_exact & lasts))

    @property
    def is_exact(self) -> bool:
        """Whether every look forms the Hessian. On a path, an earlier one will mostly do."""
        reuses = self.problem.on_a_path and vectors.size(self.problem.x0) > hessian.PROBES
        return self.cost <= _FOR_EVERY_TEST and self.kind is not Factored and not reuses

    def refresh(
        self, state: OneCallState, u: Vector, probed: Probed | None, age: Array, affordable: Array
    ) -> tuple[Look, Probed | None, Array]:
        """From the last Jacobi scaling, and on a path the last probes. It counts its products."""
        problem, x, size = self.problem, state.best.x, vectors.size(state.best.x)
        H, slope = problem.expand(x)[1], self.method.subgradient(state.best)

        def jacobi(D: Vector, last: Vector) -> Vector:
            return self.cancelled.flatten(hessian.jacobi_scaling(D, x, slope, last), D)

        def form(state: OneCallState, u: Vector) -> Look:
            entries = problem.lanes * problem.work.entrywise
            matrix = hessian.matrix(H, state.best.x, entries, is_optional=not self.is_exact)
            D = hessian.diagonal_of(matrix, x)
            u = jacobi(D, u)
            if self.feeds:
                return Look(_adopt(state, self._inverse(state, matrix, u)), D, u)
            return Look(_rescale(state, u, problem.penalty), D, u)

        if self.is_exact:
            return form(state, u), probed, jnp.int32(size)

        guess = u if state.metric is None else jax.tree.map(jnp.sqrt, state.metric.diagonal)
        D, probed, products = _diagonal(H, guess, probed, 16 * age + 1)
        u = jacobi(D, guess)
        look = Look(_rescale(state, u, problem.penalty), D, u)
        if self.feeds:
            look = only_if(affordable, lambda look: form(look.state, look.scaling), look)
        return look, probed, products + jnp.where(affordable & self.feeds, size, 0)

    def _inverse(self, state: OneCallState, matrix: Array, u: Vector) -> Dense | Factored:
        metric, scaling = state.metric, vectors.ravel(u)
        if not isinstance(metric, Factored):
            return Dense(diagonal=vectors.mul(u, u), matrix=invert(matrix, scaling))
        held = jnp.zeros_like(scaling, bool)
        if isinstance(self.problem.penalty, Separable):
            x = state.best.x
            held = vectors.ravel(
                jax.tree.map(is_held, x, *self.problem.penalty.face(x, state.best.grad))
            )
        factor = factorise(matrix, scaling, held)
        return metric.reset(vectors.mul(u, u)).replace(factor=factor, is_formed=jnp.bool(True))


def _diagonal(
    H: Operator, guess: Vector, earlier: Probed | None, seed: Array
) -> tuple[Vector, Probed | None, Array]:
    if earlier is None:
        return hessian.estimate_diagonal(H, guess, seed).diagonal, None, jnp.int32(hessian.PROBES)
    D, holds = hessian.follow_diagonal(H, earlier)
    probed = only_if(~holds, lambda _: hessian.estimate_diagonal(H, guess, seed), earlier)
    products = jnp.where(holds, 1, jnp.int32(1 + hessian.PROBES))
    return vectors.where(holds, D, probed.diagonal), probed, products


def _adopt(state: OneCallState, metric: Dense | Factored) -> OneCallState:
    """Take the inverse Hessian as the metric."""
    # While the metric's size was a guess, so was the radius.
    far = 1e3 * jnp.maximum(1, vectors.norm1(state.best.x))
    radius = jnp.where(
        state.trust.step != 1, jnp.maximum(state.trust.radius, far), state.trust.radius
    )
    trust = state.trust.replace(step=jnp.ones_like(radius), radius=radius)
    sound = jnp.isfinite(jnp.sum(metric.matrix if isinstance(metric, Dense) else metric.factor))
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
