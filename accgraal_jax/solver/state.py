"""What the solver's loop carries."""

import jax.numpy as jnp
from jax import Array

from accgraal_jax.method.one_call import OneCallState
from accgraal_jax.records import Record
from accgraal_jax.solver.follow_up import FollowUp
from accgraal_jax.solver.monitor import Monitor
from accgraal_jax.solver.solution import History
from accgraal_jax.solver.steppers import PaperRun

FLOOR_HITS = 3


class Agenda(Record):
    """When to make the next survey."""

    due: Array
    candidate: Array  # whether the run believes that it has converged
    caution: Array  # shrinks the error at which it believes so, after each false alarm
    routine_age: Array  # the monitor's age at the next routine survey
    interval: Array  # doubles with each routine survey, until a stage ends
    floor_limit: Array  # the monitor's floor hits at which to survey

    def observe(
        self, monitor: Monitor, stage_ended: Array, target: Array, interval: int, postpones: bool
    ) -> "Agenda":
        """With `postpones`, the end of a stage puts off the routine survey."""
        candidate = stage_ended & (monitor.error <= self.caution * target) | (monitor.residual == 0)
        routine_age = jnp.where(stage_ended & postpones, monitor.age + interval, self.routine_age)
        floor_limit = jnp.where(stage_ended, FLOOR_HITS, self.floor_limit)
        return Agenda(
            due=candidate | (monitor.age >= routine_age) | (monitor.floor_hits >= floor_limit),
            candidate=candidate,
            caution=self.caution,
            routine_age=routine_age,
            interval=jnp.where(stage_ended, interval, self.interval),
            floor_limit=floor_limit,
        )

    def after_survey(self, monitor: Monitor, shortfall: Array) -> "Agenda":
        """Back off. `shortfall` is tol over the error that the survey found."""
        routine = monitor.age >= self.routine_age
        return self.replace(
            due=jnp.zeros_like(self.due),
            caution=self.caution
            * jnp.where(self.candidate, jnp.fmin(jnp.fmax(shortfall, 0.01), 0.3), 1),
            routine_age=monitor.age + self.interval,
            interval=jnp.where(routine, jnp.minimum(2 * self.interval, 2**28), self.interval),
            floor_limit=jnp.maximum(self.floor_limit, 3 * monitor.floor_hits),
        )


class SolverState(Record):
    """All that is needed to continue a run."""

    method: OneCallState | PaperRun
    monitor: Monitor
    agenda: Agenda
    status: Array
    value_scale: Array  # the size of the terms that may have cancelled in f


class Run(Record):
    """A state with the counts of one call."""

    state: SolverState
    steps: Array
    evals: Array
    products: Array
    follow_up: FollowUp | None
    history: History | None
