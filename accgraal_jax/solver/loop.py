"""The solver's loop: steps, broken by surveys, which deliver the verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import binding, vectors
from accgraal_jax.method.one_call import OneCallState
from accgraal_jax.records import Record
from accgraal_jax.solver import survey
from accgraal_jax.solver.monitor import Monitor
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.solution import History
from accgraal_jax.solver.status import RUNNING, Status
from accgraal_jax.solver.steppers import PaperRun
from accgraal_jax.solver.survey import Findings
from accgraal_jax.solver.hessian_survey import FEW, HESSIAN_LIMIT, by_hessian
from accgraal_jax.solver.probe_survey import by_probes, look_for_weak_directions

_FLOOR_HITS = 3


class SolverState(Record):
    """All that is needed to continue a run."""

    method: OneCallState | PaperRun
    monitor: Monitor
    status: Array
    survey_due: Array
    candidate: Array  # whether the run believes that it has converged
    next_survey: Array  # the monitor's age at the next routine survey
    interval: Array
    caution: Array  # shrinks the error at which the run believes so, after each false alarm
    floor_limit: Array  # the monitor's floor hits at which to survey
    value_scale: Array  # the size of the terms that may have cancelled in f


class Run(Record):
    state: SolverState
    steps: Array
    evals: Array
    products: Array
    history: History | None


def default_tol(dtype: Any) -> float:
    return 1e-6 if jnp.finfo(dtype).bits == 64 else 3e-4


@dataclass(frozen=True)
class Loop:
    problem: Problem
    stepper: Any
    tol: Array
    gtol: Array | None
    max_steps: Array
    first_survey: int
    interval: int  # steps without a tenfold fall of the residual before a routine survey

    def start(self, history: History | None = None) -> Run:
        x, zero = self.problem.x0, jnp.zeros((), jnp.int32)
        state = SolverState(
            method=self.stepper.init(x),
            monitor=Monitor.start(x),
            status=zero + jnp.where(binding.is_valid(self.problem.penalty), RUNNING, Status.BAD_BOUNDS).astype(jnp.int32),
            survey_due=jnp.zeros((), bool),
            candidate=jnp.zeros((), bool),
            next_survey=zero + self.first_survey,
            interval=zero + self.interval,
            caution=jnp.ones_like(self.tol),
            floor_limit=zero + _FLOOR_HITS,
            value_scale=jnp.zeros_like(self.tol),
        )
        # The evaluation at x0 is step 0.
        return Run(state=state, steps=zero - 1, evals=zero, products=zero, history=history)

    def resume(self, saved: SolverState, fresh: Run) -> Run:
        """Continue if the problem is as it was at x̄. If not, start again from there."""
        best, penalty = saved.method.best, self.problem.penalty
        x = best.x if penalty is None else penalty.project(best.x)
        now = self.problem.evaluate(x)
        size = vectors.length(vectors.mul(saved.monitor.unit, self.stepper.residual(saved.method)))
        change = vectors.length(vectors.mul(saved.monitor.unit, vectors.sub(now.grad, best.grad)))
        same = (
            (saved.method.count > 0)
            & (abs(now.value - best.value) <= 8 * self.problem.value_eps * abs(best.value))
            & (change + abs(size - saved.monitor.residual) <= 1e-3 * size)
            & (vectors.length(vectors.sub(x, best.x)) <= 8 * jnp.finfo(size.dtype).eps * vectors.length(x))
        )
        # An earlier verdict is not taken on trust: tol may have changed.
        kept = saved.replace(status=fresh.state.status, survey_due=saved.survey_due | (saved.status != RUNNING))
        method = self.stepper.carry_over(saved.method.replace(best=best.replace(x=x)))
        restarted = fresh.state.replace(method=method)
        run = fresh.replace(
            state=vectors.where(same, kept, restarted),
            steps=jnp.where(same, 0, fresh.steps),
            evals=fresh.evals + 1,
        )
        return self._record(run)

    def is_active(self, run: Run) -> Array:
        return (run.state.status == RUNNING) & (run.steps < self.max_steps)

    def round(self, run: Run, most_steps: int | None = None) -> Run:
        """Step until a survey is due, then make it.

        Under `vmap`, lanes wait for each other here, so one survey serves them all.
        """
        first = run.steps

        def stepping(run: Run) -> Array:
            in_time = True if most_steps is None else run.steps < first + most_steps
            return self.is_active(run) & ~run.state.survey_due & in_time

        run = lax.while_loop(stepping, self._step, run)
        due, by_matrix = self.is_active(run) & run.state.survey_due, self._forms_hessian(run.state)
        if self._size > FEW:
            run = survey.only_if(due & jnp.logical_not(by_matrix), self._survey_by_probes, run)
        if self._size <= HESSIAN_LIMIT:
            run = survey.only_if(due & by_matrix, self._survey_by_hessian, run)
        return run

    def _step(self, run: Run) -> Run:
        state = run.state
        limits = jnp.finfo(self.tol.dtype)
        eps = max(self.problem.value_eps, float(limits.eps))
        noise = 16 * eps * (state.value_scale + abs(state.method.best.value))
        method, seen = self.stepper.step(state.method, noise)
        best, residual = method.best, self.stepper.residual(method)
        size = survey.magnitude(self.problem, best.x, self.tol)
        penalty = 0.0 if self.problem.penalty is None else self.problem.penalty.value(best.x)
        monitor, stage_ended = state.monitor.observe(best.x, size, best.value + penalty, residual, seen)

        candidate = stage_ended & (monitor.error <= state.caution * self._target)
        candidate |= monitor.residual == 0
        next_survey = jnp.where(stage_ended, monitor.age + self.interval, state.next_survey)
        floor_limit = jnp.where(stage_ended, _FLOOR_HITS, state.floor_limit)
        due = candidate | (monitor.floor_hits >= floor_limit) | self._stuck(monitor) | (monitor.age >= next_survey)
        runaway = (seen.rise < 0) & (seen.length > limits.max**0.5)
        status = jnp.where(runaway, Status.NO_MINIMISER, RUNNING)
        if self.gtol is not None:
            status = jnp.where(vectors.norm(residual) <= self.gtol, Status.SMALL_GRADIENT, status)
        state = state.replace(
            method=method,
            monitor=monitor,
            status=jnp.where(method.count > 0, status, Status.BAD_START).astype(jnp.int32),
            survey_due=due,
            candidate=candidate,
            floor_limit=floor_limit,
            next_survey=next_survey,
            interval=jnp.where(stage_ended, self.interval, state.interval),
            value_scale=jnp.where(monitor.age == 1, abs(best.value), state.value_scale),
        )
        run = run.replace(state=state, steps=run.steps + 1, evals=run.evals + self.stepper.evaluations)
        return self._record(run)

    @property
    def _size(self) -> int:
        return vectors.size(self.problem.x0)

    @property
    def _strict(self) -> Array:
        """At the default tolerance and below, no cost is spared on the verdict."""
        return self.tol <= 1.01 * default_tol(self.tol.dtype)

    def _stuck(self, monitor: Monitor) -> Array:
        """No progress for as long as the run took until its last progress."""
        patience = 50 if self._size <= HESSIAN_LIMIT else 300
        return monitor.age - monitor.record_age >= jnp.maximum(patience, monitor.record_age)

    def _forms_hessian(self, state: SolverState) -> Array | bool:
        if FEW < self._size <= HESSIAN_LIMIT:
            return self._strict | ~state.candidate
        return self._size <= FEW

    @property
    def _target(self) -> Array:
        """The estimated error at which to ask for a verdict.

        Probes alone cannot see a weak direction that mixes the unknowns, so where they give the
        verdict the run goes on until such a direction's gradient would stand out.
        """
        searched = self._strict | (self._size <= FEW)
        return jnp.where(searched, self.tol, jnp.minimum(self.tol, 10 * self.tol**2))

    def _survey_by_hessian(self, run: Run) -> Run:
        state, monitor = run.state, run.state.monitor
        # An entry far below the size of x is held to its own size for as long as that helps.
        exacting = self._strict & ~self._stuck(monitor) & (monitor.floor_hits < _FLOOR_HITS)
        slack = jnp.where(exacting, 3.0, jnp.inf)
        found = by_hessian(self.problem, state.method.best, self.tol, slack)
        return self._judge(run, found, found.error <= self.tol)

    def _survey_by_probes(self, run: Run) -> Run:
        state, monitor = run.state, run.state.monitor
        on_floor = (monitor.floor_hits > 0) & (3 * jnp.maximum(monitor.error, monitor.wander) <= self.tol)
        believed = state.candidate & (monitor.error <= self._target) | on_floor
        best, seed = state.method.best, 16 * monitor.age
        found = by_probes(self.problem, best, self.tol, seed, ~believed)
        if self._size > HESSIAN_LIMIT:
            wanted = self._strict & believed & (found.error <= self.tol)
            budget = 2 * monitor.age + 30
            found = look_for_weak_directions(self.problem, best, self.tol, seed, found, state.method.metric, budget, wanted)
        return self._judge(run, found, believed & (found.error <= self.tol))

    def _judge(self, run: Run, found: Findings, confirmed: Array) -> Run:
        state, monitor, best = run.state, run.state.monitor, run.state.method.best
        eps = jnp.finfo(self.tol.dtype).eps
        unit = jax.tree.map(lambda new, old: jnp.where((new > 0) & (new < jnp.inf), new, old), found.unit, monitor.unit)
        residual = self.stepper.residual(state.method)
        energy, pull, extent, start = vectors.sums(
            lambda x, u, r, x0: ((x / u) ** 2, abs(x * r), abs(x), abs(x0)), best.x, unit, residual, self.problem.x0
        )
        stationary = monitor.residual == 0
        hopeless = self._stuck(monitor)

        # Down an exponential tail, each stage is as long as the last until the gradient is lost.
        escaping = (monitor.drift >= 3) & (found.flat | (found.error * extent > monitor.stride / 100))
        no_minimiser = escaping & stationary | hopeless & (
            (monitor.drift >= 8) | (eps * extent > jnp.maximum(1, start))
        )
        # No error is small relative to x = 0. There, x need only be lost in the gradient's noise.
        tiny = 100 * eps * jnp.maximum(vectors.size(best.x), start)
        at_zero = hopeless & (extent <= tiny) & (extent > 0) & (pull >= energy / 100) & ~found.flat
        exact = stationary if self.problem.penalty is None else False
        success = (confirmed | at_zero | exact) & ~escaping
        status = jnp.select(
            [success, no_minimiser, hopeless], [Status.SUCCESS, Status.NO_MINIMISER, Status.STALLED], RUNNING
        )

        routine = monitor.age >= state.next_survey
        method = self.stepper.reseed(state.method, unit, found, state.candidate | (monitor.age == 1))
        state = state.replace(
            method=method,
            monitor=monitor.in_units(unit, self.stepper.residual(method)),
            status=status.astype(jnp.int32),
            survey_due=jnp.zeros_like(state.survey_due),
            next_survey=monitor.age + state.interval,
            interval=jnp.where(routine, jnp.minimum(2 * state.interval, 2**28), state.interval),
            caution=jnp.where(state.candidate & ~success, state.caution * jnp.clip(self.tol / found.error, 0.01, 0.3), state.caution),
            floor_limit=jnp.maximum(state.floor_limit, 3 * monitor.floor_hits),
            value_scale=jnp.where(jnp.isfinite(energy) & (monitor.age > 1), energy, state.value_scale),
        )
        run = run.replace(state=state, steps=run.steps + 1, evals=run.evals + 1, products=run.products + found.products)
        return self._record(run)

    def _record(self, run: Run) -> Run:
        if run.history is None:
            return run
        method = run.state.method
        step_size, curvature, restart = self.stepper.trace(method)
        penalty = 0.0 if self.problem.penalty is None else self.problem.penalty.value(method.best.x)
        entry = History(
            value=method.best.value + penalty,
            grad_norm=vectors.norm(self.stepper.residual(method)),
            step_size=step_size,
            curvature=curvature,
            restart=restart,
        )
        index = jnp.maximum(run.steps, 0)
        return run.replace(history=jax.tree.map(lambda log, new: log.at[index].set(new), run.history, entry))
