"""The solver's light inner loops: one evaluation a step, and no Hessian."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.method.constants import paper_constants
from accgraal_jax._src.method.one_call import OneCall, OneCallState, Outcome
from accgraal_jax._src.method.paper import Paper, PaperState
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.solver.solution import History, Step
from accgraal_jax._src.termination.constants import VALUE_ROUNDINGS, runaway

PAPER = Paper(paper_constants())


class Walk(NamedTuple):
    """What the steps change."""

    state: OneCallState
    paper: PaperState | None
    steps: Array
    fall: Array  # of F in this round, by the gradients where values are too coarse
    slope: Array  # along the last step
    s_norm: Array
    x_norm: Array
    grad_norm: Array | None  # kept only for `gtol` and the history
    history: History | None

    @property
    def runs_away(self) -> Array:
        """Whether F has fallen in this round, and x and its last step are beyond all measure."""
        longest = runaway(self.fall.dtype) / 4  # a little further, the next step would overflow
        return (jnp.minimum(self.x_norm, self.s_norm) > longest) & (self.fall > 0)


@dataclass(frozen=True)
class Stepper:
    problem: Problem
    method: OneCall
    energy: Array  # Σ Hᵢᵢxᵢ², or zero: the size of the terms that may cancel in f

    def run(self, walk: Walk, going: Callable[[Walk], Array]) -> Walk:
        def loop(walk: Walk, step: Callable[[Walk, Array], Walk], accelerated: bool) -> Walk:
            def body(walk: Walk) -> Walk:
                return step(walk, ceiling(self.problem, walk.state, self.energy))

            def its_turn(walk: Walk) -> Array:
                return going(walk) & (walk.state.safeguard.accelerated == accelerated)

            return lax.while_loop(its_turn, body, walk)

        if self.method.takes_quasi_newton_steps(walk.state.metric):
            walk = loop(walk, self._quasi_newton, False)
        return loop(walk, self._accelerated if walk.paper is None else self._paper, True)

    def _quasi_newton(self, walk: Walk, ceiling: Array) -> Walk:
        query, move = self.method.quasi_newton_query(walk.state)
        point = self.problem.evaluate(query)
        noise = VALUE_ROUNDINGS * self.problem.value_eps * self.energy
        stepped = self.method.quasi_newton_step(walk.state, point, move, ceiling, noise)
        return take(walk, *stepped, Step.QUASI_NEWTON)

    def _accelerated(self, walk: Walk, ceiling: Array) -> Walk:
        query, xi = self.method.accelerated_query(walk.state)
        stepped = self.method.accelerated_step(
            walk.state, self.problem.evaluate(query), xi, ceiling
        )
        return take(walk, *stepped, Step.ACCELERATED)

    def _paper(self, walk: Walk, ceiling: Array) -> Walk:
        """Algorithm 1's x̄ is not monotone, so the best point is kept beside it."""
        assert walk.paper is not None
        evaluate, eps = self.problem.evaluate, self.problem.value_eps
        tilde = evaluate(walk.paper.x_tilde)
        paper = PAPER.absorb(walk.paper, tilde, jnp.isfinite(tilde.value), evaluate, eps)
        state, first = self.method.consider(walk.state, tilde, None, ceiling)
        state, second = self.method.consider(state, paper.bar, None, ceiling)
        seen = first.seen._replace(delta_f=-_fall(first) - _fall(second), lam=paper.curvature)
        state = state.replace(safeguard=state.safeguard.observe(state.residual, False))
        outcome = Outcome(seen, first.accepted | second.accepted, state.best.grad)
        return take(walk._replace(paper=paper), state, outcome, Step.ACCELERATED)


def ceiling(problem: Problem, state: OneCallState, energy: Array) -> Array:
    """The rise in F's value that may be rounding."""
    size = energy + (abs(state.best.value) + abs(state.penalty_value))
    return VALUE_ROUNDINGS * problem.value_eps * size


def take(walk: Walk, state: OneCallState, outcome: Outcome, kind: Step) -> Walk:
    """Count a step that has led to this state."""
    grad_norm = walk.grad_norm
    if grad_norm is not None:
        grad_norm = jnp.where(outcome.accepted, vectors.norm(outcome.G), grad_norm)
    walk = walk._replace(
        state=state,
        steps=walk.steps + 1,
        fall=walk.fall + _fall(outcome),
        slope=outcome.seen.slope,
        s_norm=outcome.seen.s_norm,
        x_norm=jnp.where(outcome.accepted, outcome.seen.x_norm, walk.x_norm),
        grad_norm=grad_norm,
    )
    return record(walk, kind, outcome.seen.lam)


def record(walk: Walk, kind: Step, lam: Array | float = jnp.inf) -> Walk:
    if walk.history is None or walk.grad_norm is None:
        return walk
    state, paper = walk.state, walk.paper
    eta = jnp.where(state.safeguard.accelerated, state.epoch.eta, state.trust.step)
    entry = History(
        value=state.best.value + state.penalty_value,
        grad_norm=walk.grad_norm,
        step_size=eta if paper is None else paper.eta,
        curvature=jnp.asarray(lam, eta.dtype),
        restart=state.epoch.H == 0 if paper is None else paper.eta == paper.H,
        kind=jnp.int8(kind),
    )
    history = jax.tree.map(lambda log, new: log.at[walk.steps].set(new), walk.history, entry)
    return walk._replace(history=history)


def _fall(outcome: Outcome) -> Array:
    return jnp.where(outcome.accepted, -outcome.seen.delta_f, 0)
