"""The solver's loop: steps, broken by surveys, which deliver the verdict."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import binding, vectors
from accgraal_jax.method.one_call import OneCallState
from accgraal_jax.solver.follow_up import FollowUp
from accgraal_jax.solver.monitor import Monitor
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.solution import History
from accgraal_jax.solver.state import FLOOR_HITS, Agenda, Run, SolverState
from accgraal_jax.solver.status import RUNNING, Status
from accgraal_jax.solver.survey import only_if
from accgraal_jax.solver.verdict import Examination, Hessians, Judge


@dataclass(frozen=True)
class Loop:
    problem: Problem
    stepper: Any  # a OneCallStepper or a PaperStepper
    judge: Judge
    gtol: Array | None
    max_steps: Array
    first_survey: int
    interval: int  # steps between routine surveys

    def start(self, history: History | None = None) -> Run:
        x, zero, no = self.problem.x0, jnp.zeros((), jnp.int32), jnp.zeros((), bool)
        status = jnp.where(binding.is_valid(self.problem.penalty), RUNNING, Status.BAD_BOUNDS)
        state = SolverState(
            method=self.stepper.init(x),
            monitor=Monitor.start(x),
            agenda=Agenda(
                due=no,
                candidate=no,
                caution=jnp.ones_like(self.judge.tol),
                routine_age=zero + self.first_survey,
                interval=zero + self.interval,
                floor_limit=zero + FLOOR_HITS,
            ),
            status=status.astype(jnp.int32),
            value_scale=jnp.zeros_like(self.judge.tol),
        )
        closed = FollowUp(staleness=jnp.zeros_like(self.judge.tol), borrowed=x)
        # The evaluation at x0 is step 0.
        return Run(
            state=state,
            steps=zero - 1,
            evals=zero,
            products=zero,
            follow_up=closed if self.judge.follows_up else None,
            history=history,
        )

    def resume(self, saved: SolverState, fresh: Run) -> Run:
        """Continue if the problem is as it was at x̄. If not, start again from there."""
        best, penalty, unit = saved.method.best, self.problem.penalty, saved.monitor.unit
        x = best.x if penalty is None else penalty.project(best.x)
        now = self.problem.evaluate(x)
        size = vectors.length(vectors.mul(unit, self.stepper.residual(saved.method)))
        change = vectors.length(vectors.mul(unit, vectors.sub(now.grad, best.grad)))
        rounding = 8 * self.problem.value_eps
        same = (
            (saved.method.count > 0)
            & (abs(now.value - best.value) <= rounding * abs(best.value))
            & (change + abs(size - saved.monitor.residual) <= 1e-3 * size)
            & (vectors.length(vectors.sub(x, best.x)) <= rounding * vectors.length(x))
        )
        # An earlier verdict is not taken on trust: tol may have changed.
        agenda = saved.agenda.replace(due=saved.agenda.due | (saved.status != RUNNING))
        kept = saved.replace(status=fresh.state.status, agenda=agenda)
        method = self.stepper.carry_over(saved.method.replace(best=best.replace(x=x)))
        state = vectors.where(same, kept, fresh.state.replace(method=method))
        steps = jnp.where(same, 0, fresh.steps)
        run = fresh.replace(state=state, steps=steps, evals=fresh.evals + 1)
        if run.follow_up is not None:
            assert isinstance(state.method, OneCallState)
            staleness = jnp.where(saved.status == RUNNING, -state.method.planned, 0).clip(0)
            borrowed = self.judge.gauge(x).borrowed(unit)
            run = run.replace(follow_up=FollowUp(staleness=staleness, borrowed=borrowed))
        return self._record(run)

    def save(self, run: Run) -> SolverState:
        """The state to return, from which `resume` can continue a follow-up.

        The saved format has no field for one. `planned` is unused between steps and otherwise
        never negative, so it holds minus the staleness.
        """
        if run.follow_up is None:
            return run.state
        return run.state.replace(method=run.state.method.replace(planned=-run.follow_up.staleness))

    def is_active(self, run: Run) -> Array:
        return (run.state.status == RUNNING) & (run.steps < self.max_steps)

    def round(self, run: Run, most_steps: int | None = None) -> Run:
        """Step until a survey is due, then make it.

        Under `vmap`, lanes wait for each other here, so that one survey serves them all.
        """
        first, judge = run.steps, self.judge

        def stepping(run: Run) -> Array:
            in_time = True if most_steps is None else run.steps < first + most_steps
            return self.is_active(run) & ~run.state.agenda.due & in_time

        run = lax.while_loop(stepping, self._step, run)
        due = self.is_active(run) & run.state.agenda.due
        by_probes = functools.partial(self._survey, judge.by_probes)
        by_hessian = functools.partial(self._survey, judge.by_hessian)
        if judge.hessians is Hessians.ROUTINE:
            candidate = run.state.agenda.candidate
            return only_if(due & ~candidate, by_hessian, only_if(due & candidate, by_probes, run))
        return only_if(due, by_hessian if judge.hessians is Hessians.ALL else by_probes, run)

    def _step(self, run: Run) -> Run:
        state, problem = run.state, self.problem
        noise = 16 * problem.value_eps * (state.value_scale + abs(state.method.best.value))
        method, query, seen = self.stepper.step(state.method, noise)
        best, residual = method.best, self.stepper.residual(method)
        gauge = self.judge.gauge(best.x)
        monitor, stage_ended = state.monitor.observe(
            best.x, gauge.size, problem.total(best), residual, seen
        )
        agenda = state.agenda.observe(
            monitor, stage_ended, self.judge.target, self.interval, not self.judge.follows_up
        )

        runaway = (seen.rise < 0) & (seen.length > jnp.finfo(noise.dtype).max ** 0.5)
        status = jnp.where(runaway, Status.NO_MINIMISER, RUNNING)
        due, follow_up = agenda.due | self.judge.is_stuck(monitor), run.follow_up
        if follow_up is not None:
            borrowed = gauge.limited(follow_up.borrowed, self.judge.is_exacting(monitor))
            size = gauge.error(vectors.sub(query, state.method.best.x), borrowed)
            follow_up, confirmed = follow_up.observe(seen, size, method.promise, self.judge.tol)
            status = jnp.where(confirmed, Status.SUCCESS, status)
            due &= ~follow_up.is_open
        if self.gtol is not None:
            status = jnp.where(vectors.norm(residual) <= self.gtol, Status.SMALL_GRADIENT, status)
        state = SolverState(
            method=method,
            monitor=monitor,
            agenda=agenda.replace(due=due),
            status=jnp.where(method.count > 0, status, Status.BAD_START).astype(jnp.int32),
            value_scale=jnp.where(monitor.age == 1, abs(best.value), state.value_scale),
        )
        evals = run.evals + self.stepper.evaluations
        return self._record(
            run.replace(state=state, steps=run.steps + 1, evals=evals, follow_up=follow_up)
        )

    def _survey(self, examine: Callable[[SolverState], Examination], run: Run) -> Run:
        state, monitor = run.state, run.state.monitor
        examined = examine(state)
        found = examined.found
        unit = jax.tree.map(
            lambda new, old: jnp.where((new > 0) & (new < jnp.inf), new, old),
            found.unit,
            monitor.unit,
        )
        (energy,) = vectors.sums(lambda x, unit: ((x / unit) ** 2,), state.method.best.x, unit)
        method = self.stepper.reseed(
            state.method, unit, found.inverse, state.agenda.candidate | (monitor.age == 1)
        )
        follow_up = run.follow_up and self.judge.follow_up(state, found)
        state = SolverState(
            method=method,
            monitor=monitor.in_units(unit, self.stepper.residual(method)),
            agenda=state.agenda.after_survey(monitor, self.judge.tol / found.error),
            status=self.judge.status(state, examined, self.stepper.residual(state.method), energy),
            value_scale=jnp.where(
                jnp.isfinite(energy) & (monitor.age > 1), energy, state.value_scale
            ),
        )
        tested = int(self.judge.tests_step(found))
        return self._record(
            run.replace(
                state=state,
                follow_up=follow_up,
                steps=run.steps + 1,
                evals=run.evals + 1 + tested,
                products=run.products + found.products + tested,
            )
        )

    def _record(self, run: Run) -> Run:
        if run.history is None:
            return run
        method = run.state.method
        step_size, curvature, restart = self.stepper.trace(method)
        entry = History(
            value=self.problem.total(method.best),
            grad_norm=vectors.norm(self.stepper.residual(method)),
            step_size=step_size,
            curvature=curvature,
            restart=restart,
        )
        index = jnp.maximum(run.steps, 0)
        history = jax.tree.map(lambda log, new: log.at[index].set(new), run.history, entry)
        return run.replace(history=history)
