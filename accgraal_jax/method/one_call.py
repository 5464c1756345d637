"""The default variant: epochs of the one-call recursion, with restarts and a learned metric."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax import vectors
from accgraal_jax.method import epoch as recursion
from accgraal_jax.method import leap, restart, segment
from accgraal_jax.method.constants import OneCallConstants
from accgraal_jax.method.epoch import Epoch
from accgraal_jax.method.penalty import Coupled, Penalty, Separable, residual
from accgraal_jax.method.restart import Watchdog
from accgraal_jax.method.segment import Point, Segment
from accgraal_jax.metrics import Dense, LimitedMemory, Metric
from accgraal_jax.metrics.diagonal import Secant
from accgraal_jax.records import Record
from accgraal_jax.vectors import Scalar, Vector


class OneCallState(Record):
    count: Array  # finite evaluations taken in
    best: Point  # x̄
    grad_length: Array  # ‖ḡ‖₁
    epoch: Epoch
    metric: Metric
    watchdog: Watchdog
    restarting: Array  # whether the next query opens an epoch
    curvature: Array  # the last Λ
    first_step: Array  # t in an epoch's first query, x̄ - t·Mḡ
    first_residual: Array  # the residual when the epoch began
    reach: Array  # the longest first move allowed
    planned: Array  # the length of the last query's move if it opened an epoch, else 0
    promise: Array  # ⟨ḡ, Mḡ⟩ if the last query was a leap, else 0
    wild_run: Array  # wild moves in a row


@dataclass(frozen=True)
class OneCall:
    """`propose` names the next query point, and `absorb` takes in the evaluation there."""

    constants: OneCallConstants
    penalty: Penalty | None = None
    initial_step: Scalar | None = None
    restarts: bool = True

    def init(self, x: Vector, metric: Metric) -> OneCallState:
        def zeros(dtype: Any, *names: str) -> dict[str, Any]:
            return {name: jnp.zeros((), dtype) for name in names}

        real = vectors.real_dtype(x)
        return OneCallState(
            best=segment.unseeded(x),
            epoch=Epoch(x=segment.wide_zeros(x), **zeros(real, "eta", "H")),
            metric=metric,
            watchdog=Watchdog(**zeros(real, "record"), **zeros(jnp.int32, "idle", "doublings")),
            restarting=jnp.ones((), bool),
            **zeros(jnp.int32, "count", "wild_run"),
            **zeros(real, "grad_length", "curvature", "first_step", "first_residual"),
            **zeros(real, "reach", "planned", "promise"),
        )

    def propose(self, state: OneCallState) -> tuple[Vector, OneCallState]:
        x_bar, metric = state.best.wide_x, state.metric

        def in_epoch() -> tuple[Vector, Epoch, Array, Array]:
            direction, prox = self._scaled(state, state.best.grad), self._prox(state)
            plain = metric is None and self.penalty is None
            length = (
                state.grad_length
                if plain
                else vectors.length(self._scaled(state, self.residual(state)))
            )
            t = recursion.bounded(jnp.minimum(state.first_step, vectors.ratio(state.reach, length)))
            opened = recursion.begin(
                x_bar, direction, t / recursion.first_move(self.constants), prox
            )
            epoch = vectors.where(state.restarting, opened, state.epoch)
            x_tilde = recursion.query(epoch, x_bar, direction, prox, self.constants)
            if self.penalty is not None:
                # Averages are not sparse, so an epoch opens with a plain prox step.
                sparse = prox(vectors.add_scaled(x_bar, -t, direction), t)
                x_tilde = vectors.where(state.restarting, sparse, self.penalty.confine(x_tilde))
            return x_tilde, epoch, jnp.where(state.restarting, t * length, 0), jnp.zeros_like(t)

        def by_leap() -> tuple[Vector, Epoch, Array, Array]:
            assert isinstance(metric, Dense | LimitedMemory)
            assert isinstance(self.penalty, Separable | None)
            x_tilde, planned, promise = leap.query(
                x_bar, state.best.grad, metric, self.penalty, state.first_step, state.reach
            )
            return x_tilde, state.epoch, planned, promise

        if _leaps(state):
            leaping = state.restarting & state.watchdog.allows_restart
            x_tilde, epoch, planned, promise = vectors.where(leaping, by_leap(), in_epoch())
        else:
            x_tilde, epoch, planned, promise = in_epoch()
        return x_tilde, state.replace(epoch=epoch, planned=planned, promise=promise)

    def absorb(
        self,
        state: OneCallState,
        point: Point,
        finite: Array,
        value_eps: float = 0.0,
        clear_rise: Array | None = None,
    ) -> tuple[OneCallState, Segment]:
        """Take in the evaluation at x̃. `finite` is false if its value was given and is not.

        A rise in value above `clear_rise` is rejected, whatever the gradients say. The segment
        that comes back holds the change of f + h at x̄ as its rise.
        """
        seeded = state.count > 0
        seen = segment.measure(
            state.best, point, state.grad_length, self._diagonal(state), value_eps
        )
        finite = finite & jnp.isfinite(seen.grad_length + seen.length)
        penalty_rise = 0.0 if self.penalty is None else self.penalty.rise(state.best, point)
        seen = seen._replace(slope=seen.slope + penalty_rise, rise=seen.rise + penalty_rise)
        falls = (seen.rise <= 0) & jnp.isfinite(seen.bend)
        if clear_rise is not None:
            falls &= ~(point.value - state.best.value + penalty_rise > clear_rise)
        accepted = finite & (falls | ~seeded)
        # Inside an epoch that the watchdog protects, only a non-finite point forces a restart.
        breakable = (state.watchdog.allows_restart | state.restarting) & self.restarts
        wild = ~finite | (restart.is_wild(seen, accepted) & breakable)
        opening_step, opening_reach = self._opening(seen)
        direction, prox = self._scaled(state, point.grad), self._prox(state)
        new = state.replace(
            count=jnp.where(finite, jnp.minimum(state.count, 2**30) + 1, state.count),
            best=vectors.where(accepted, point, state.best),
            grad_length=jnp.where(accepted, seen.grad_length, state.grad_length),
            epoch=recursion.advance(state.epoch, direction, seen.curvature, prox, self.constants),
            curvature=jnp.where(seeded, seen.curvature, jnp.inf),
            first_step=jnp.where(seeded, state.first_step, opening_step),
            wild_run=jnp.where(wild, state.wild_run + 1, 0),
        )

        gap = new.grad_length if self.penalty is None else vectors.length(self.residual(new))
        watchdog = state.watchdog.observe(gap)
        wanted = ~accepted | self._learns(state)
        if self.penalty is not None:
            wanted |= gap <= 0.3 * state.first_residual
        # A leap is a whole epoch, so a restart follows it even when none is allowed.
        restarting = ~seeded | wild | (state.promise != 0)
        restarting |= wanted & watchdog.allows_restart & self.restarts
        metric, first_step = self._learn(state, point, seen, accepted, seeded & restarting & ~wild)
        reach = restart.next_reach(seen.length, state.planned, accepted, new.wild_run)
        # The opening move was a guess, so its length says little about the next.
        reach = jnp.where((state.count == 1) & accepted, 1e3 * reach, reach)
        return new.replace(
            metric=metric,
            watchdog=watchdog,
            restarting=restarting,
            first_step=jnp.where(seeded, first_step, opening_step),
            first_residual=jnp.where(restarting, gap, state.first_residual),
            reach=jnp.where(seeded, reach, opening_reach),
        ), seen._replace(rise=jnp.where(accepted & seeded, seen.rise, 0))

    def _opening(self, seen: Segment) -> tuple[Array, Array]:
        """The first step and the reach of the first epoch."""
        if self.initial_step is None:
            return vectors.ratio(seen.opening, seen.grad_length, 1.0), seen.opening
        step = self.initial_step * recursion.first_move(self.constants)
        return jnp.asarray(step, seen.length.dtype), jnp.full_like(seen.length, jnp.inf)

    def _learns(self, state: OneCallState) -> bool:
        """A coupled prox admits too little of a metric for secants to be of use."""
        return state.metric is not None and not isinstance(self.penalty, Coupled)

    def _learn(
        self, state: OneCallState, point: Point, seen: Segment, accepted: Array, learning: Array
    ) -> tuple[Metric, Array]:
        """The metric and the first step for an epoch that starts after this segment."""
        if state.metric is None or not self._learns(state):
            step = recursion.bounded(jnp.minimum(seen.curvature, 1e6 * state.first_step))
            return state.metric, jnp.where(learning, step, state.first_step)
        usable = learning & (seen.bend > 0) & (seen.curvature > 0) & (seen.curvature < jnp.inf)

        def change(new: Array, old: Array) -> Array:
            return jnp.where(usable, lax.rsqrt(seen.bend) * (new - old), 0)

        s = jax.tree.map(change, point.wide_x, state.best.wide_x)
        y = jax.tree.map(change, point.grad, state.best.grad)
        if self.penalty is not None and isinstance(state.metric, LimitedMemory):
            y = jax.tree.map(lambda s, y: jnp.where(s == 0, 0, y), s, y)  # the free variables'
        pair = Secant(
            s=s,
            y=y,
            usable=usable,
            stiffness=vectors.ratio(seen.slope, state.promise, 0.0) * (seen.slope / seen.bend),
            unscaled=state.first_step != 1,
            forget=state.promise < 0,
        )
        # Where f shows no curvature there is no pair to learn from, so lengthen the step.
        flat = learning & accepted
        flat_step = jnp.where(flat, recursion.bounded(4 * state.first_step), state.first_step)
        return state.metric.learn(pair), jnp.where(usable, 1, flat_step)

    def residual(self, state: OneCallState) -> Vector:
        """ḡ, or with a penalty the prox-gradient residual: zero exactly at a minimiser."""
        if self.penalty is None:
            return state.best.grad
        steps = self._steps(state, recursion.bounded(state.first_step))
        return residual(self.penalty, state.best.wide_x, state.best.grad, steps)

    def _diagonal(self, state: OneCallState) -> Vector | None:
        if state.metric is None:
            return None
        diagonal = state.metric.diagonal
        return diagonal if self.penalty is None else self.penalty.admit(diagonal)

    def _scaled(self, state: OneCallState, grad: Vector) -> Vector:
        diagonal = self._diagonal(state)
        return grad if diagonal is None else vectors.mul(diagonal, grad)

    def _steps(self, state: OneCallState, eta: Array) -> Vector:
        return self._scaled(state, jax.tree.map(lambda g: jnp.full_like(g, eta), state.best.grad))

    def _prox(self, state: OneCallState) -> recursion.Prox:
        penalty = self.penalty
        return lambda v, eta: v if penalty is None else penalty.prox(v, self._steps(state, eta))


def _leaps(state: OneCallState) -> bool:
    return isinstance(state.metric, Dense | LimitedMemory)
