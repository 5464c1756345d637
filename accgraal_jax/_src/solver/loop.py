"""The solver's outer loop: a round of steps, a look at the Hessian, and the termination test."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import only_if
from accgraal_jax._src.inputs import binding
from accgraal_jax._src.method.one_call import OneCall, OneCallState
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.solver import steps
from accgraal_jax._src.solver.refresh import Refresher
from accgraal_jax._src.solver.solution import History, Step
from accgraal_jax._src.solver.steps import Stepper, Walk
from accgraal_jax._src.states import VERSION, Patience, SolverState
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.decision import Curvature, decide
from accgraal_jax._src.termination.estimate import error_scale
from accgraal_jax._src.termination.status import RUNNING, Status
from accgraal_jax._src.vectors import Vector

_SHORTEST_ROUND = 64  # steps, unless they feed on Hessians; later rounds are half the run


class Run(NamedTuple):
    walk: Walk
    status: Array
    error: Array
    unique: Array
    patience: Patience
    scaling: Vector  # Jacobi's, at the last look
    energy: Array  # Σ Hᵢᵢxᵢ² then: the size of the terms that may cancel in f
    value: Array  # F then
    residual: Array  # and the safeguard's record
    opened: Array  # the step at which this round began
    earliest: Array  # and before which it may not end
    hessian_step: Array  # and at which the Hessian was last formed
    skips: Array  # whether this round takes no steps
    short: Array  # the relative length of a step that calls for the termination test
    extra_evals: Array  # beyond one a step
    products: Array


@dataclass(frozen=True)
class Loop:
    problem: Problem
    start: Point  # the evaluation at x0, or at a saved state's point
    tol: Array | None  # None for no termination test
    gtol: Array | None
    max_steps: Array

    @property
    def method(self) -> OneCall:
        return OneCall(self.problem.penalty, self.problem.value_eps)

    @property
    def refresher(self) -> Refresher:
        return Refresher(self.problem, self.method)

    def begin(
        self, metric: Metric, is_paper: bool, saved: SolverState | None, history: History | None
    ) -> Run:
        start, zero, count = self.start, jnp.zeros_like(self.start.value), jnp.int32(0)
        state = self.method.start(start, metric)
        paper = steps.PAPER.init(start.x) if is_paper else None
        patience = Patience(age=count, idle=count, error=zero + jnp.inf)
        if saved is not None:
            fresh = state, paper, patience
            kept = saved.method, saved.paper, saved.patience
            state, paper, patience = vectors.where(self._is_unchanged(saved, state), kept, fresh)

        grad_norm = None
        if self.gtol is not None or history is not None:
            grad_norm = vectors.norm(self._first_residual(state))
        x_norm = vectors.norm1(start.x)
        walk = Walk(state, paper, count, zero, zero, zero + jnp.inf, x_norm, grad_norm, history)
        finite = jnp.isfinite(start.value) & jnp.isfinite(vectors.norm1(start.grad))
        status = jnp.where(finite, self._status_by_steps(walk), Status.BAD_START)
        status = jnp.where(binding.is_valid(self.problem.penalty), status, Status.BAD_BOUNDS)
        return Run(
            walk=steps.record(walk, Step.NONE),
            status=status.astype(jnp.int32),
            error=zero + jnp.inf,
            unique=zero == 0,
            patience=patience,
            scaling=jax.tree.map(jnp.ones_like, start.x),
            energy=zero,
            value=zero + jnp.inf,
            residual=zero + jnp.inf,
            opened=count,
            earliest=count,
            hessian_step=count,
            skips=(zero == 0) & (self.refresher.opens(state) and self._looks(state)),
            short=zero + self._first_short(state),
            extra_evals=count + 1,
            products=count,
        )

    def save(self, run: Run) -> SolverState:
        """A run that has ended starts afresh with its patience."""
        patience = run.patience.replace(
            age=self._age(run), idle=jnp.where(run.status == RUNNING, run.patience.idle, 0)
        )
        walk = run.walk
        return SolverState(
            version=jnp.int32(VERSION), method=walk.state, paper=walk.paper, patience=patience
        )

    def is_active(self, run: Run) -> Array:
        return (run.status == RUNNING) & (run.walk.steps < self.max_steps)

    def round(self, run: Run, most_steps: int | None = None) -> Run:
        """Under `vmap`, lanes wait for each other here, so that one Hessian serves them all."""
        state, refresher = run.walk.state, self.refresher
        length = jnp.maximum(_SHORTEST_ROUND, (run.patience.age + run.opened) // 2)
        if refresher.feeds(state):
            length = jnp.int32(2 + 0.8 * refresher.cost)
        floor = 0.0 if self.tol is None else self.tol**2 * vectors.norm1(self.problem.x0)

        def is_short(walk: Walk) -> Array:
            # Without the Hessian, the error is more steps long the more steps the run has taken.
            age = run.patience.age + walk.steps
            steps_long = 1 if refresher.feeds(state) and refresher.is_exact else 1 + age // 4
            relative = run.short / jnp.asarray(steps_long).astype(run.short.dtype)
            relative = jnp.maximum(
                jnp.where(walk.fall > 0, relative, 0), 2 * c.eps(run.short.dtype)
            )
            short = walk.s_norm <= relative * (walk.x_norm + floor)
            if self.tol is not None and state.metric is not None:
                # A step along a flat direction is long, but gains nothing.
                short |= abs(walk.slope) < c.eps(relative.dtype) / 16 * walk.fall
            return short & (walk.steps > run.earliest)

        def is_over(walk: Walk) -> Array:
            # Until x has moved, a new Hessian would be the old one.
            longest = jnp.where(walk.fall > 0, length, jnp.maximum(length, _SHORTEST_ROUND))
            return (
                run.skips
                | is_short(walk)
                | (walk.steps >= jnp.maximum(run.opened + longest, run.earliest))
            )

        last = self.max_steps
        if most_steps is not None:
            last = jnp.minimum(last, run.walk.steps + most_steps)

        def going(walk: Walk) -> Array:
            return (self._status_by_steps(walk) == RUNNING) & (walk.steps < last) & ~is_over(walk)

        walk = Stepper(self.problem, self.method, run.energy).run(run.walk, going)
        extra = (walk.steps - run.walk.steps) * int(walk.paper is not None)
        new = run._replace(
            walk=walk, status=self._status_by_steps(walk), extra_evals=run.extra_evals + extra
        )
        short = is_short(walk) | (run.skips & (run.opened > 0))
        return only_if(self.is_active(new) & is_over(walk), lambda r: self._review(r, short), new)

    def _review(self, run: Run, short: Array) -> Run:
        """Between rounds."""
        walk, eps = run.walk, c.eps(run.energy.dtype)
        value, residual = (
            walk.state.best.value + walk.state.penalty_value,
            walk.state.safeguard.record,
        )
        scaled = vectors.norm(vectors.mul(run.scaling, self.method.subgradient(walk.state.best)))
        measured = (run.energy > 0) & (not isinstance(self.problem.penalty, Coupled))
        least = jnp.where(measured, eps**c.LEAST_FALL * scaled**2, 0)
        fell = (
            (value < run.value - least - 16 * self.problem.value_eps * abs(value))
            | (walk.fall > least + eps * run.energy + 100 * eps**2 * abs(value))
            | (residual < run.residual)
        )
        run = run._replace(
            value=jnp.minimum(value, run.value), residual=residual, skips=jnp.zeros_like(run.skips)
        )
        if self._looks(walk.state):
            run, curvature = self._look(run)
        if self.tol is None:
            idle = jnp.where(fell, 0, run.patience.idle + c.IDLE_AT_NOISE)
            status = jnp.where(idle >= c.PATIENCE, Status.STALLED, RUNNING).astype(jnp.int32)
            run = run._replace(patience=run.patience.replace(idle=idle), status=status)
        else:
            due = (self._is_near(run, curvature, short) | ~fell) & self.is_active(run)
            run = run._replace(
                patience=run.patience.replace(idle=jnp.where(fell, 0, run.patience.idle))
            )
            run = only_if(due, lambda run: self._test(run, curvature, fell), run)
        # Before the run gives up, Accelerated GRAAL has a turn.
        state = run.walk.state
        guard = state.safeguard.hand_over(2 * run.patience.idle >= c.PATIENCE)
        walk = run.walk._replace(state=state.replace(safeguard=guard), fall=jnp.zeros_like(value))
        return run._replace(
            walk=walk, opened=walk.steps, earliest=jnp.maximum(run.earliest, walk.steps)
        )

    def _looks(self, state: OneCallState) -> bool:
        """For the metric's sake alone, a Hessian is not worth differences of gradients."""
        return self.tol is not None or (state.metric is not None and self.problem.has_hessian)

    def _look(self, run: Run) -> tuple[Run, Curvature]:
        walk, refresher = run.walk, self.refresher
        affordable = walk.steps - run.hessian_step >= int(0.8 * min(refresher.cost, 2**30))
        state, curvature, products = refresher.refresh(
            walk.state, run.scaling, self._age(run), affordable
        )
        energy = vectors.sums(lambda x, D: (D * x * x,), state.best.x, curvature.diagonal)[0]
        return run._replace(
            walk=steps.record(walk._replace(state=state, steps=walk.steps + 1), Step.HESSIAN),
            scaling=curvature.scaling,
            energy=jnp.where(jnp.isfinite(energy), energy, run.energy),
            hessian_step=jnp.where(affordable, walk.steps, run.hessian_step),
            products=run.products + products,
        ), curvature

    def _is_near(self, run: Run, curvature: Curvature, short: Array) -> Array:
        """Whether the test may pass. A fresh inverse Hessian knows better than the last step."""
        state, u = run.walk.state, curvature.scaling
        if not (self.refresher.feeds(state) and self.refresher.is_exact):
            return short | (self._age(run) >= c.LONG_RUN)
        assert self.tol is not None
        unheld = state.replace(trust=state.trust.replace(radius=jnp.inf + state.trust.radius))
        step = vectors.sub(self.method.quasi_newton_query(unheld)[0], state.best.x)
        scale = error_scale(state.best.x, self.problem.x0, u, self.tol)
        return (vectors.largest(vectors.divide(step, scale)) <= run.short) | ~run.unique

    def _test(self, run: Run, curvature: Curvature, fell: Array) -> Run:
        assert self.tol is not None
        walk, eps = run.walk, c.eps(self.tol.dtype)
        patience = run.patience.replace(age=self._age(run))
        status, unique, found, patience, evaluations = decide(
            self.problem, self.start, walk.state.best, curvature, self.tol, patience, fell
        )
        # The pure method keeps the Newton step only as its last, or if its own steps get nowhere.
        slack = jnp.where(fell & (walk.state.metric is None), -jnp.inf, 100 * eps**2 * run.energy)
        close = (status == Status.SUCCESS) | (found.steady & (found.error <= self.tol))
        slack = jnp.where(close, jnp.finfo(slack.dtype).max, slack)
        state, outcome = self.method.consider(walk.state, found.end, found.xi, slack=slack)
        radius = jnp.maximum(
            state.trust.radius, jnp.where(outcome.accepted, outcome.seen.s_norm, 0)
        )
        state = state.replace(trust=state.trust.replace(radius=radius))
        return run._replace(
            walk=steps.take(walk, state, outcome, Step.NEWTON),
            # A costly test is not repeated at once.
            earliest=walk.steps
            + jnp.minimum(found.products, 2 * _SHORTEST_ROUND + patience.age) // 2,
            # Newton steps go on while they work. They do not drift along a flat direction.
            skips=outcome.accepted & (close | (state.residual < walk.state.residual / 2)),
            status=status,
            error=found.error,
            unique=unique,
            patience=patience.replace(age=run.patience.age),
            short=run.short * jnp.clip(self.tol / found.error, 0.03, 0.3),
            extra_evals=run.extra_evals + evaluations - 1,
            products=run.products + found.products,
        )

    def _status_by_steps(self, walk: Walk) -> Array:
        runaway = jnp.minimum(walk.x_norm, walk.s_norm) > jnp.finfo(walk.fall.dtype).max ** 0.5
        status = jnp.where(runaway & (walk.fall > 0), Status.NO_MINIMISER, RUNNING)
        if self.gtol is not None and walk.grad_norm is not None:
            status = jnp.where(walk.grad_norm <= self.gtol, Status.SMALL_GRADIENT, status)
        return status.astype(jnp.int32)

    def _age(self, run: Run) -> Array:
        return jnp.minimum(run.patience.age + run.walk.steps, 2**26)

    def _first_short(self, state: OneCallState) -> Array | float:
        if self.tol is None:
            return 0.0
        if self.refresher.feeds(state) and self.refresher.is_exact:
            return self.tol**0.5 / 2  # the test's own Newton step then squares the error
        return self.tol if state.metric is None else 10 * self.tol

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
