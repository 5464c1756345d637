"""Between rounds of steps: a look at the Hessian, and perhaps the termination test."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method.one_call import OneCall
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.hessian import Curvature
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.solver import steps
from accgraal_jax._src.solver.schedule import Run, Schedule
from accgraal_jax._src.solver.solution import Step
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination.decision import decide
from accgraal_jax._src.termination.estimate import error_scale
from accgraal_jax._src.termination.status import RUNNING, Status


@dataclass(frozen=True)
class Review:
    problem: Problem
    method: OneCall
    schedule: Schedule
    start: Point
    max_steps: Array

    @property
    def looks(self) -> bool:
        """For the metric's sake alone, a Hessian is not worth differences of gradients."""
        tol, has_metric = self.schedule.tol, self.schedule.refresher.has_metric
        return tol is not None or (has_metric and self.problem.has_hessian)

    def end_round(self, run: Run, short: Array) -> Run:
        """`short` says whether a short step ended it."""
        tol, run = self.schedule.tol, self._take_stock(run)
        if self.looks:
            run = self._look(run)
        idle = jnp.where(run.fell, 0, run.patience.idle + (c.IDLE_AT_NOISE if tol is None else 0))
        run = run._replace(patience=run.patience.replace(idle=idle))
        if tol is not None:
            due = self._is_near(run, tol, short) | ~run.fell | (run.age >= c.LONG_RUN)
            return _open_round(run._replace(awaits_test=due & (run.walk.steps < self.max_steps)))
        status = jnp.where(idle >= c.PATIENCE, Status.STALLED, RUNNING)
        return _open_round(run._replace(status=status.astype(jnp.int32)))

    def _take_stock(self, run: Run) -> Run:
        """Whether the round made progress: in F's values, by its gradients, or in the residual."""
        state, eps = run.walk.state, c.eps(run.energy.dtype)
        value, residual = state.best.value + state.penalty_value, state.safeguard.record
        G = self.method.subgradient(state.best)
        # Where f is nearly linear a Jacobi step promises far too much, so it is cut to x's length.
        promised = jnp.minimum(
            vectors.norm(vectors.mul(run.scaling, G)) ** 2,
            vectors.norm1(G) * vectors.largest(state.best.x),
        )
        measured = (run.energy > 0) & (not isinstance(self.problem.penalty, Coupled))
        least = jnp.where(measured, eps**c.LEAST_FALL * promised, 0)
        fell = (
            (value < run.value - least - c.VALUE_ROUNDINGS * self.problem.value_eps * abs(value))
            | (run.walk.fall > least + eps * run.energy + c.FALL_ROUNDINGS * eps**2 * abs(value))
            | (residual < run.residual)
        )
        value = jnp.minimum(value, run.value)
        return run._replace(value=value, residual=residual, fell=fell, skips=jnp.zeros_like(fell))

    def _look(self, run: Run) -> Run:
        walk, refresher = run.walk, self.schedule.refresher
        forms = self.schedule.wants_hessian(run, walk) | refresher.is_exact
        forms |= walk.steps == 0  # an opening look is made only where that is cheap
        (state, D, u), probed, products = refresher.refresh(
            walk.state, run.scaling, run.probed, run.age, forms
        )
        energy = vectors.sums(lambda x, D: (D * x * x,), state.best.x, D)[0]
        return run._replace(
            walk=steps.record(walk._replace(state=state, steps=walk.steps + 1), Step.HESSIAN),
            diagonal=D,
            scaling=u,
            probed=probed,
            energy=jnp.where(jnp.isfinite(energy), energy, run.energy),
            hessian_step=jnp.where(forms, walk.steps + 1, run.hessian_step),
            hessian_residual=jnp.where(forms, run.residual, run.hessian_residual),
            products=run.products + products,
        )

    def _is_near(self, run: Run, tol: Array, short: Array) -> Array:
        """Whether the test may pass. A fresh inverse Hessian knows better than the last step."""
        if not self.schedule.is_newton:
            return short
        state = run.walk.state
        unheld = state.replace(trust=state.trust.replace(radius=jnp.inf + state.trust.radius))
        step = vectors.sub(self.method.quasi_newton_query(unheld)[0], state.best.x)
        scale = error_scale(state.best.x, self.problem.x0, run.scaling, tol)
        return (vectors.largest(vectors.divide(step, scale)) <= run.short) | ~run.unique

    def test(self, run: Run) -> Run:
        walk, fell, tol = run.walk, run.fell, self.schedule.tol
        assert tol is not None
        eps, H = c.eps(tol.dtype), self.problem.expand(walk.state.best.x)[1]
        metric = None if isinstance(self.problem.penalty, Coupled) else walk.state.metric
        curvature = Curvature(
            H, run.diagonal, run.scaling, metric, self.schedule.refresher.cancelled
        )
        patience = run.patience.replace(age=run.age)
        status, found, patience, evaluations, products = decide(
            self.problem, self.start, walk.state.best, curvature, tol, patience, fell
        )
        # The pure method keeps the Newton step only as its last, or if its own steps get nowhere:
        # they have stopped, or crawl down a flat direction.
        declines = fell & ~found.slopes & (walk.state.metric is None)
        slack = jnp.where(declines, -jnp.inf, c.FALL_ROUNDINGS * eps**2 * run.energy)
        close = found.steady & (jnp.minimum(found.error, found.step) <= tol)
        close |= status == Status.SUCCESS
        slack = jnp.where(close, jnp.finfo(slack.dtype).max, slack)
        ceiling = jnp.where(close, jnp.inf, steps.ceiling(self.problem, walk.state, run.energy))
        state, outcome = self.method.consider(walk.state, found.end, found.xi, ceiling, slack)
        radius = jnp.maximum(
            state.trust.radius, jnp.where(outcome.accepted, outcome.seen.s_norm, 0)
        )
        state = state.replace(trust=state.trust.replace(radius=radius))
        # Newton steps go on while they work. Otherwise a costly test is not repeated at once.
        pause = jnp.minimum(found.products // 2, c.SHORTEST_ROUND + patience.age // 2)
        # The proved rate needs other steps to keep up with them; each counts as two, with its look.
        spare = run.skipped < c.SHORTEST_ROUND + walk.steps - 2 * run.skipped
        works = outcome.accepted & (close | found.contracts) & spare
        taken = steps.take(walk, state, outcome, Step.NEWTON)
        tested = run._replace(
            walk=taken,
            awaits_test=jnp.zeros_like(fell),
            earliest=walk.steps + pause,
            skips=works,
            skipped=jnp.where(works, run.skipped + 1, run.skipped),
            status=jnp.where(taken.runs_away, jnp.int32(Status.NO_MINIMISER), status),
            error=found.error,
            unique=found.unique,
            patience=patience.replace(age=run.patience.age),
            short=run.short * jnp.clip(tol / found.error, *c.SHORTER),
            extra_evals=run.extra_evals + evaluations,
            products=run.products + products,
        )
        return _open_round(tested)


def _open_round(run: Run) -> Run:
    """Before the run gives up, Accelerated GRAAL has a turn."""
    state, count = run.walk.state, run.walk.steps
    guard = state.safeguard.hand_over(2 * run.patience.idle >= c.PATIENCE)
    walk = run.walk._replace(state=state.replace(safeguard=guard), fall=jnp.zeros_like(run.value))
    return run._replace(walk=walk, opened=count, earliest=jnp.maximum(run.earliest, count))
