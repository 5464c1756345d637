"""The solver's outer loop: rounds of steps, each with its review, and now and then the test."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import only_if
from accgraal_jax._src.method.one_call import OneCall, OneCallState
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Factored, Metric
from accgraal_jax._src.newton.cancellation import Cancelled
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.solver import steps
from accgraal_jax._src.solver.refresh import Refresher
from accgraal_jax._src.solver.review import Review
from accgraal_jax._src.solver.schedule import Run, Schedule
from accgraal_jax._src.solver.solution import History, Step
from accgraal_jax._src.solver.steps import Stepper, Walk
from accgraal_jax._src.states import VERSION, Patience, SolverState
from accgraal_jax._src.termination.status import RUNNING, Status
from accgraal_jax._src.vectors import Vector


@dataclass(frozen=True)
class Loop:
    problem: Problem
    start: Point  # the evaluation at x0, or at a saved state's point
    cancelled: Cancelled  # there
    metric: Metric  # there
    tol: Array | None  # None for no termination test
    gtol: Array | None
    max_steps: Array

    @property
    def method(self) -> OneCall:
        return OneCall(self.problem.penalty, self.problem.value_eps)

    @property
    def schedule(self) -> Schedule:
        refresher = Refresher(self.problem, self.method, type(self.metric), self.cancelled)
        return Schedule(refresher, self.tol, self.gtol)

    @property
    def review(self) -> Review:
        return Review(self.problem, self.method, self.schedule, self.start, self.max_steps)

    def begin(
        self, is_paper: bool, saved: SolverState | None, warm: Array, history: History | None
    ) -> Run:
        """`warm` says that the metric comes from a like problem, so its step is trusted at once."""
        start, zero, count = self.start, jnp.zeros_like(self.start.value), jnp.int32(0)
        G = self.method.subgradient(start)
        residual, x_norm = vectors.sums(lambda G, x: (abs(G), abs(x)), G, start.x)
        state = self.method.start(start, self.metric, residual, x_norm)
        warm &= self.method.takes_quasi_newton_steps(self.metric)
        trust = state.trust.replace(step=zero + 1, radius=jnp.maximum(state.trust.radius, x_norm))
        state = state.replace(trust=vectors.where(warm, trust, state.trust))
        paper = steps.PAPER.init(start.x) if is_paper else None
        patience = Patience(age=count, idle=count, error=zero + jnp.inf)
        if saved is not None:
            fresh = state, paper, patience
            # This call's prox may rule out the quasi-Newton steps that the last one was taking.
            guard = saved.method.safeguard.hand_over(state.safeguard.accelerated)
            method = saved.method.replace(metric=self.metric, safeguard=guard)
            kept = method, saved.paper, saved.patience
            state, paper, patience = vectors.where(self._is_unchanged(saved, state), kept, fresh)

        grad_norm = None
        if self.gtol is not None or history is not None:
            grad_norm = vectors.norm(self._first_residual(state))
        walk = Walk(state, paper, count, zero, zero, zero + jnp.inf, x_norm, grad_norm, history)
        finite = jnp.isfinite(start.value) & jnp.isfinite(vectors.norm1(start.grad))
        status = jnp.where(finite, self._status_by_steps(walk), Status.BAD_START)
        penalty = self.problem.penalty
        if isinstance(penalty, Coupled):
            status = jnp.where(penalty.is_feasible(start.x), status, Status.INFEASIBLE)
        if penalty is not None:
            status = jnp.where(penalty.is_valid, status, Status.BAD_BOUNDS)
        return Run(
            walk=steps.record(walk, Step.NONE),
            status=status.astype(jnp.int32),
            error=zero + jnp.inf,
            unique=zero == 0,
            patience=patience,
            diagonal=jax.tree.map(jnp.ones_like, start.x),
            scaling=jax.tree.map(jnp.ones_like, start.x),
            probed=None,
            energy=zero,
            value=zero + jnp.inf,
            residual=zero + jnp.inf,
            opened=count,
            earliest=count,
            hessian_step=count,
            hessian_residual=state.safeguard.record,
            fell=zero == 0,
            awaits_test=zero > 0,
            skips=~warm & self.schedule.refresher.opens(x_norm) & self.review.looks,
            skipped=count,
            short=zero + self.schedule.first_short,
            extra_evals=count + 1,
            products=self.cancelled.products if self.review.looks else count,
        )

    def save(self, run: Run) -> SolverState:
        """A run that has ended starts afresh with its patience."""
        idle = jnp.where(run.status == RUNNING, run.patience.idle, 0)
        patience, state = run.patience.replace(age=run.age, idle=idle), run.walk.state
        if isinstance(state.metric, Factored):
            state = state.replace(metric=state.metric.without_factor())
        return SolverState(
            version=jnp.int32(VERSION), method=state, paper=run.walk.paper, patience=patience
        )

    def is_active(self, run: Run) -> Array:
        return (run.status == RUNNING) & (run.walk.steps < self.max_steps)

    def advance(self, run: Run, most_steps: Array | int | None = None) -> Run:
        """Up to the next termination test. Under `vmap`, lanes wait for each other to share it."""
        last = self.max_steps
        if most_steps is not None:
            last = jnp.minimum(last, run.walk.steps + most_steps)

        def going(run: Run) -> Array:
            return (run.status == RUNNING) & (run.walk.steps < last) & ~run.awaits_test

        run = lax.while_loop(going, lambda run: self._round(run, last), run)
        return run if self.tol is None else only_if(run.awaits_test, self.review.test, run)

    def _round(self, run: Run, last: Array) -> Run:
        """Lanes wait here too, so that one Hessian serves them all."""
        schedule = self.schedule

        def going(walk: Walk) -> Array:
            running = (self._status_by_steps(walk) == RUNNING) & (walk.steps < last)
            return running & ~schedule.is_over(run, walk)

        walk = Stepper(self.problem, self.method, run.energy).run(run.walk, going)
        extra = (walk.steps - run.walk.steps) * int(walk.paper is not None)
        new = run._replace(
            walk=walk, status=self._status_by_steps(walk), extra_evals=run.extra_evals + extra
        )
        short = schedule.is_short(run, walk) | (run.skips & (run.opened > 0))
        over = self.is_active(new) & schedule.is_over(run, walk)
        return only_if(over, lambda run: self.review.end_round(run, short), new)

    def _status_by_steps(self, walk: Walk) -> Array:
        status = jnp.where(walk.runs_away, Status.NO_MINIMISER, RUNNING)
        if self.gtol is not None and walk.grad_norm is not None:
            status = jnp.where(walk.grad_norm <= self.gtol, Status.SMALL_GRADIENT, status)
        return status.astype(jnp.int32)

    def _first_residual(self, state: OneCallState) -> Vector:
        penalty, best = self.problem.penalty, state.best
        if not isinstance(penalty, Coupled):
            return self.method.subgradient(best)
        eta = state.epoch.eta
        steps = jax.tree.map(lambda x: jnp.full_like(x, eta), best.x)
        landing = penalty.prox(vectors.add_scaled(best.x, -eta, best.grad), steps)
        return vectors.scale(1 / eta, vectors.sub(best.x, landing))

    def _is_unchanged(self, saved: SolverState, now: OneCallState) -> Array:
        """Whether the problem is as it was at the saved point."""
        was = saved.method

        def terms(x0: Array, g0: Array, x1: Array, g1: Array) -> tuple[Array, ...]:
            return abs(x1 - x0), abs(x1), abs(g1 - g0)

        moved, size, change = vectors.sums(
            terms, was.best.x, was.best.grad, now.best.x, now.best.grad
        )
        values = jnp.stack([was.best.value, was.penalty_value])
        shift = abs(jnp.stack([now.best.value, now.penalty_value]) - values)
        rounding = 8 * self.problem.value_eps
        same = jnp.all(shift <= rounding * abs(values)) & (moved <= rounding * size)
        return same & (change <= 1e-3 * was.residual) & (was.residual > 0)
