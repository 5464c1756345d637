"""The two variants behind one interface for the loop."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method import segment
from accgraal_jax.method.one_call import OneCall, OneCallState
from accgraal_jax.method.paper import Paper, PaperState
from accgraal_jax.method.segment import Point, Segment
from accgraal_jax.metrics import Dense, Metric
from accgraal_jax.records import Record
from accgraal_jax.solver.problem import Problem
from accgraal_jax.vectors import Vector


@dataclass(frozen=True)
class OneCallStepper:
    method: OneCall
    problem: Problem
    metric: Metric
    evaluations = 1

    def init(self, x: Vector) -> OneCallState:
        return self.method.init(x, self.metric)

    def step(self, state: OneCallState, value_noise: Array) -> tuple[OneCallState, Vector, Segment]:
        """The new state, the query point, and the segment from x̄ to it."""
        query, state = self.method.propose(state)
        point = self.problem.evaluate(vectors.where(state.count > 0, query, state.best.x))
        finite = jnp.isfinite(point.value)
        new, seen = self.method.absorb(state, point, finite, self.problem.value_eps, value_noise)
        # A bad start is reported with its value.
        value = jnp.where(new.count > 0, new.best.value, point.value)
        return new.replace(best=new.best.replace(value=value)), point.x, seen

    def residual(self, state: OneCallState) -> Vector:
        return self.method.residual(state)

    def trace(self, state: OneCallState) -> tuple[Array, Array, Array]:
        """The step size, the curvature estimate and whether the next query restarts."""
        step = jnp.where(state.restarting, state.first_step, state.epoch.eta)
        return step, state.curvature, state.restarting

    def reseed(
        self, state: OneCallState, unit: Vector, inverse: Array | None, unleash: Array
    ) -> OneCallState:
        """Give the metric a survey's findings, and start an epoch in it.

        With `unleash`, the Newton step that follows is not held to the length of the last move.
        """
        metric = state.metric
        if metric is None:
            return state
        diagonal = vectors.mul(unit, unit)
        if isinstance(metric, Dense) and inverse is not None:
            sound = jnp.isfinite(jnp.sum(inverse))
            matrix = jnp.where(sound, inverse, metric.matrix)
            reach = jnp.maximum(state.reach, 1e3 * jnp.maximum(1, vectors.length(state.best.x)))
            new = state.replace(
                metric=Dense(diagonal=diagonal, matrix=matrix),
                first_step=jnp.where(sound, 1, state.first_step),
                reach=jnp.where(unleash & sound, reach, state.reach),
            )
        else:
            new = state.replace(metric=metric.revise(diagonal))
        return new.replace(restarting=jnp.ones_like(state.restarting))

    def carry_over(self, state: OneCallState) -> OneCallState:
        """A fresh run from x̄, for a changed objective. Only the metric is kept."""
        return self.method.init(state.best.x, state.metric)


class PaperRun(Record):
    """Algorithm 1's x̄ is not monotone, so the best point is kept beside it."""

    paper: PaperState
    best: Point

    @property
    def metric(self) -> None:
        return None

    @property
    def count(self) -> Array:
        return self.paper.count


@dataclass(frozen=True)
class PaperStepper:
    method: Paper
    problem: Problem
    evaluations = 2

    def init(self, x: Vector) -> PaperRun:
        return PaperRun(paper=self.method.init(x), best=segment.unseeded(x))

    def step(self, run: PaperRun, value_noise: Array) -> tuple[PaperRun, Vector, Segment]:
        eps = self.problem.value_eps

        def better(best: Point, point: Point) -> tuple[Point, Segment]:
            seen = segment.measure(best, point, vectors.length(best.grad), None, eps)
            falls = (seen.rise <= 0) & (point.value <= best.value + value_noise)
            finite = jnp.isfinite(point.value + seen.bend)
            return vectors.where(falls & finite, point, best), seen

        tilde = self.problem.evaluate(run.paper.x_tilde)
        paper = self.method.absorb(
            run.paper, tilde, jnp.isfinite(tilde.value), self.problem.evaluate, eps
        )
        best, seen = better(vectors.where(run.count > 0, run.best, tilde), tilde)
        best = vectors.where(paper.count > 0, better(best, paper.bar)[0], best)
        return PaperRun(paper=paper, best=best), tilde.x, seen._replace(rise=jnp.fmin(seen.rise, 0))

    def residual(self, run: PaperRun) -> Vector:
        return run.best.grad

    def trace(self, run: PaperRun) -> tuple[Array, Array, Array]:
        return run.paper.eta, run.paper.curvature, run.paper.eta == run.paper.H

    def reseed(
        self, run: PaperRun, unit: Vector, inverse: Array | None, unleash: Array
    ) -> PaperRun:
        return run

    def carry_over(self, run: PaperRun) -> PaperRun:
        return self.init(run.best.x)
