"""Whether a run has converged, has failed, or should go on."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.solver import survey
from accgraal_jax.solver.curvature import Operator
from accgraal_jax.solver.follow_up import FollowUp
from accgraal_jax.solver.gauge import Gauge
from accgraal_jax.solver.hessian_survey import by_hessian
from accgraal_jax.solver.monitor import Monitor
from accgraal_jax.solver.probe_survey import by_probes
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.state import FLOOR_HITS, SolverState
from accgraal_jax.solver.status import RUNNING, Status
from accgraal_jax.solver.survey import Findings
from accgraal_jax.solver.weak_search import look_for_weak_directions
from accgraal_jax.vectors import Vector

LOOSEST_TOL = 0.01  # further out, a Newton step is too poor a measure of the error


def default_tol(dtype: Any) -> float:
    return 1e-6 if jnp.finfo(dtype).bits == 64 else 3e-4


class Examination(NamedTuple):
    found: Findings
    confirmed: Array  # whether the survey puts x within tol of a minimiser


class Hessians(enum.Enum):
    """Which surveys form the Hessian."""

    ALL = enum.auto()
    ROUTINE = enum.auto()  # it is so costly that probes should give the verdict
    NONE = enum.auto()


@dataclass(frozen=True)
class Judge:
    problem: Problem
    tol: Array
    hessians: Hessians
    follows_up: bool  # whether the steps after a Hessian survey are Newton steps
    patience: int  # the least number of steps without progress before giving up

    @property
    def size(self) -> int:
        return vectors.size(self.problem.x0)

    @property
    def target(self) -> Array:
        """The run's own estimate of its error at which it asks for a verdict."""
        if self.hessians is not Hessians.ALL:
            return self.tol / 30  # so that the costly search is seldom needed twice
        if not self.follows_up:
            return self.tol
        # An early Hessian speeds the last steps as well as judging them.
        return self.tol / 10 if self.problem.penalty else jnp.maximum(self.tol, LOOSEST_TOL)

    def gauge(self, x: Vector) -> Gauge:
        return Gauge.at(x, self.problem.x0, self.tol)

    def is_stuck(self, monitor: Monitor) -> Array:
        """No progress for as long as the run took until its last progress."""
        return monitor.age - monitor.record_age >= jnp.maximum(self.patience, monitor.record_age)

    def is_exacting(self, monitor: Monitor) -> Array:
        """An entry far below the size of x is held to its own size for as long as that helps."""
        return ~self.is_stuck(monitor) & (monitor.floor_hits < 3 * FLOOR_HITS)

    def _is_sure(self, state: SolverState, found: Findings, H: Operator | None) -> Array:
        """Whether the survey's step is a fair measure of the error. Testing that needs H."""
        lost = found.error <= 8 * jnp.finfo(self.tol.dtype).eps
        only_rounding = lost | self.is_stuck(state.monitor) | (state.monitor.floor_hits > 0)
        if H is None:
            return only_rounding
        best = state.method.best
        return only_rounding | survey.curvature_persists(self.problem, best, found.step, H)

    def by_hessian(self, state: SolverState) -> Examination:
        best = state.method.best
        H = survey.hessian_at(self.problem, best.x)
        found = by_hessian(self.problem, best, H, self.tol, self.is_exacting(state.monitor))
        sure = self._is_sure(state, found, None if self.follows_up else H)
        return Examination(found, sure & (found.error <= self.tol))

    def by_probes(self, state: SolverState) -> Examination:
        problem, tol, monitor, best = self.problem, self.tol, state.monitor, state.method.best
        settled = (3 * jnp.maximum(monitor.error, monitor.wander) <= tol) & (monitor.floor_hits > 0)
        believed = settled | state.agenda.candidate & (monitor.error <= self.target)
        H, seed = survey.hessian_at(problem, best.x), 16 * monitor.age
        found = by_probes(problem, best, H, tol, seed, ~believed, self.is_exacting(monitor))
        passed = believed & (found.error <= tol) & self._is_sure(state, found, H)
        if state.method.metric is None:  # the search needs units, which hurried probes give badly
            again = by_probes(problem, best, H, tol, seed, passed, ~passed)
            unit = vectors.where(passed, again.unit, found.unit)
            found = found._replace(unit=unit, products=found.products + again.products)
        found = look_for_weak_directions(
            problem, best, tol, seed, found, state.method.metric, 4 * monitor.age + 1000, passed
        )
        return Examination(found, passed & (found.error <= tol))

    def tests_step(self, found: Findings) -> bool:
        """Whether the survey tried its own step, at the cost of an evaluation and a product."""
        return not self.follows_up or found.inverse is None

    def follow_up(self, state: SolverState, found: Findings) -> FollowUp:
        gauge = self.gauge(state.method.best.x)
        borrowed = gauge.borrowed(found.unit)
        # With a penalty a short step may only mean a wrong face, so the survey itself must pass.
        wanted = (found.error <= self.tol) | found.sharp & (self.problem.penalty is None)
        wanted &= ~self._is_escaping(state, found) & (not self.tests_step(found))
        return FollowUp.start(wanted, gauge.error(found.step, borrowed), borrowed)

    def _is_escaping(self, state: SolverState, found: Findings) -> Array:
        """Down an exponential tail, every stage is as long until the gradient is lost."""
        monitor, extent = state.monitor, vectors.length(state.method.best.x)
        return (monitor.drift >= 3) & (found.flat | (found.error * extent > monitor.stride / 100))

    def status(
        self, state: SolverState, examined: Examination, residual: Vector, energy: Array
    ) -> Array:
        """The status after a survey. `energy` is Σ Hᵢᵢxᵢ²."""
        monitor, best, found = state.monitor, state.method.best, examined.found
        eps = jnp.finfo(self.tol.dtype).eps
        pull, extent, start = vectors.sums(
            lambda x, r, x0: (abs(x * r), abs(x), abs(x0)), best.x, residual, self.problem.x0
        )
        stationary, stuck = monitor.residual == 0, self.is_stuck(monitor)

        escaping = self._is_escaping(state, found)
        far = (monitor.drift >= 8) | (eps * extent > jnp.maximum(1, start))

        # No error is small relative to x = 0. There, x need only be lost in the gradient's noise.
        only_noise = (monitor.floor_hits > 0) | (monitor.fall <= eps**1.5 * abs(best.value))
        from_zero = (start == 0) & only_noise & (pull > 10 * eps**0.5 * energy)
        tiny = 100 * eps * jnp.where(from_zero, self.size, start)
        at_zero = stuck & ~found.flat & (extent * jnp.maximum(1, found.error) <= tiny)

        status = jnp.where(stuck, Status.STALLED, RUNNING)
        status = jnp.where(escaping & stationary | stuck & far, Status.NO_MINIMISER, status)
        status = jnp.where((examined.confirmed | at_zero) & ~escaping, Status.SUCCESS, status)
        return status.astype(jnp.int32)
