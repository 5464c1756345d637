"""Whether a run has converged, has failed, or should go on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.solver.hessian_survey import FEW, HESSIAN_LIMIT, by_hessian
from accgraal_jax.solver.monitor import Monitor
from accgraal_jax.solver.probe_survey import by_probes, look_for_weak_directions
from accgraal_jax.solver.problem import Problem
from accgraal_jax.solver.state import FLOOR_HITS, SolverState
from accgraal_jax.solver.status import RUNNING, Status
from accgraal_jax.solver.survey import Findings
from accgraal_jax.vectors import Vector

ROUGH = 1.001e-3  # a looser tol asks for a rough answer, which gets a quick check


def default_tol(dtype: Any) -> float:
    return 1e-6 if jnp.finfo(dtype).bits == 64 else 3e-4


class Examination(NamedTuple):
    found: Findings
    confirmed: Array  # whether the survey puts x within tol of a minimiser


@dataclass(frozen=True)
class Judge:
    problem: Problem
    tol: Array
    strict: Array | bool  # whether tol is at most ROUGH
    patience: int  # the least number of steps without progress before giving up

    @property
    def size(self) -> int:
        return vectors.size(self.problem.x0)

    @property
    def target(self) -> Array:
        """The run's own estimate of its error at which it asks for a verdict.

        Probes alone cannot see a weak direction that mixes the unknowns, so for a rough answer
        the run goes on to about tol², where that direction's gradient is likely to stand out.
        """
        if self.size <= FEW:
            return self.tol
        strict = self.tol if self.size <= HESSIAN_LIMIT else self.tol / 100
        return jnp.where(self.strict, strict, self.tol**2 / 3)

    def is_stuck(self, monitor: Monitor) -> Array:
        """No progress for as long as the run took until its last progress."""
        return monitor.age - monitor.record_age >= jnp.maximum(self.patience, monitor.record_age)

    def forms_hessian(self, state: SolverState) -> Array | bool:
        if FEW < self.size <= HESSIAN_LIMIT:
            return self.strict is True or self.strict | ~state.agenda.candidate
        return self.size <= FEW

    def _is_exacting(self, monitor: Monitor) -> Array:
        """An entry far below the size of x is held to its own size for as long as that helps."""
        return self.strict & ~self.is_stuck(monitor) & (monitor.floor_hits < 3 * FLOOR_HITS)

    def by_hessian(self, state: SolverState) -> Examination:
        found = by_hessian(
            self.problem, state.method.best, self.tol, self._is_exacting(state.monitor)
        )
        return Examination(found, found.error <= self.tol)

    def by_probes(self, state: SolverState) -> Examination:
        monitor, best, seed = state.monitor, state.method.best, 16 * state.monitor.age
        settled = 3 * jnp.maximum(monitor.error, monitor.wander) <= self.tol
        believed = state.agenda.candidate & (monitor.error <= self.target) | settled & (
            monitor.floor_hits > 0
        )
        found = by_probes(self.problem, best, self.tol, seed, ~believed, self._is_exacting(monitor))
        if self.size > HESSIAN_LIMIT:
            wanted, budget = (
                self.strict & believed & (found.error <= self.tol),
                4 * monitor.age + 1000,
            )
            found = look_for_weak_directions(
                self.problem, best, self.tol, seed, found, state.method.metric, budget, wanted
            )
        return Examination(found, believed & (found.error <= self.tol))

    def status(
        self, state: SolverState, examined: Examination, residual: Vector, energy: Array
    ) -> Array:
        """The status after a survey. `energy` is Σ Hᵢᵢxᵢ²."""
        monitor, best, (found, confirmed) = state.monitor, state.method.best, examined
        eps = jnp.finfo(self.tol.dtype).eps
        pull, extent, start = vectors.sums(
            lambda x, r, x0: (abs(x * r), abs(x), abs(x0)), best.x, residual, self.problem.x0
        )
        stationary, stuck = monitor.residual == 0, self.is_stuck(monitor)

        # Down an exponential tail, each stage is as long as the last until the gradient is lost.
        escaping = (monitor.drift >= 3) & (
            found.flat | (found.error * extent > monitor.stride / 100)
        )
        far = (monitor.drift >= 8) | (eps * extent > jnp.maximum(1, start))

        # No error is small relative to x = 0. There, x need only be lost in the gradient's noise.
        only_noise = (monitor.floor_hits > 0) | (monitor.fall <= eps**1.5 * abs(best.value))
        from_zero = (start == 0) & only_noise & (pull > 10 * eps**0.5 * energy)
        tiny = 100 * eps * jnp.where(from_zero, self.size, start)
        at_zero = stuck & ~found.flat & (extent * jnp.maximum(1, found.error) <= tiny)

        status = jnp.where(stuck, Status.STALLED, RUNNING)
        status = jnp.where(escaping & stationary | stuck & far, Status.NO_MINIMISER, status)
        status = jnp.where((confirmed | at_zero) & ~escaping, Status.SUCCESS, status)
        return status.astype(jnp.int32)
