"""The default variant: the one-call recursion with restarts, and quasi-Newton steps beside it.

Each kind of step has a `query`, which names the next point, and a `step`, which takes in the
evaluation there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import detach
from accgraal_jax._src.method import epoch as recursion
from accgraal_jax._src.method import quasi_newton, segment
from accgraal_jax._src.method.epoch import Epoch
from accgraal_jax._src.method.penalty import Coupled, Penalty, Separable
from accgraal_jax._src.method.quasi_newton import Move, Trust
from accgraal_jax._src.method.safeguard import Safeguard
from accgraal_jax._src.method.segment import Point, Segment, Subgradient, bounded
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Scalar, Vector


class OneCallState(Saved):
    best: Point  # x̄
    penalty_value: Array  # h(x̄)
    residual: Array  # the 1-norm of a subgradient of F at x̄
    epoch: Epoch
    safeguard: Safeguard
    metric: Metric
    trust: Trust


class Outcome(NamedTuple):
    """What a step saw."""

    seen: Segment
    accepted: Array
    G: Vector


@dataclass(frozen=True)
class OneCall:
    penalty: Penalty | None
    value_eps: float | None  # None if there are no values
    gamma: Scalar = recursion.GAMMA
    restarts: bool = True

    def takes_quasi_newton_steps(self, metric: Metric) -> bool:
        """A coupled prox admits too little of a metric for secants to be of use."""
        return metric is not None and not isinstance(self.penalty, Coupled)

    def start(
        self,
        point: Point,
        metric: Metric,
        residual: Array,
        x_norm: Array,
        eta: Scalar | None = None,
    ) -> OneCallState:
        """From the evaluation at a feasible x₀, and the 1-norms of its `subgradient` and of x₀."""
        x = point.wide_x
        first = segment.opening_step(x_norm, residual) if eta is None else eta
        first = bounded(jnp.asarray(first).astype(residual.dtype))
        zero = jnp.zeros_like(residual)
        return OneCallState(
            best=point,
            penalty_value=zero if self.penalty is None else self.penalty.value(x),
            residual=residual,
            epoch=Epoch(x=x, eta=first, H=zero),
            safeguard=Safeguard.start(residual, not self.takes_quasi_newton_steps(metric)),
            metric=metric,
            trust=Trust(step=first, radius=first * residual, shrink=zero + 0.2),
        )

    def subgradient(self, point: Point) -> Vector:
        """The shortest of F's, or f's gradient if h is coupled."""
        if isinstance(self.penalty, Separable):
            return self.penalty.residual(point.wide_x, point.grad)
        return point.grad

    def accelerated_query(self, state: OneCallState) -> tuple[Vector, Vector | None]:
        """x̃ and ξ."""
        best, penalty, diagonal = state.best, self.penalty, self._diagonal(state)

        def prox(v: Vector, tau: Array) -> Vector:
            assert penalty is not None
            return penalty.prox(v, _times(diagonal, jax.tree.map(lambda v: 0 * v + tau, v)))

        x_tilde, xi = recursion.query(
            state.epoch,
            best.wide_x,
            _times(diagonal, best.grad),
            prox if penalty else None,
            self.gamma,
        )
        return x_tilde, xi if diagonal is None else vectors.divide(xi, diagonal)

    def accelerated_step(
        self, state: OneCallState, point: Point, xi: Vector | None, ceiling: Scalar = jnp.inf
    ) -> tuple[OneCallState, Outcome]:
        new, (seen, accepted, G) = self.consider(state, point, xi, ceiling)
        old, finite = state.epoch, jnp.isfinite(seen.delta_f + seen.overlap + seen.bregman)
        direction = jax.tree.map(lambda G: jnp.where(finite, G, 0), G)
        direction = _times(self._diagonal(state), direction)
        epoch = recursion.advance(old, state.best.wide_x, direction, seen, self.gamma)
        if not self.restarts:  # the certificate is then about x₀, so the epoch must begin there
            accepted &= epoch.H > 0
            new = vectors.where(accepted, new, state)

        guard = new.safeguard.observe(new.residual, self.takes_quasi_newton_steps(state.metric))
        restarts = ~accepted & (old.H > 0) & guard.may_restart & self.restarts
        a, _, tau = recursion.coefficients(old, self.gamma)
        first = jnp.clip(jnp.where(finite, seen.lam, 0), tau / 10, jnp.maximum(old.H, a))
        epoch = Epoch(
            x=vectors.where(finite, epoch.x, old.x),
            eta=jnp.where(restarts | ~finite, bounded(first), epoch.eta),
            H=jnp.where(restarts | ~finite, 0, epoch.H),
        )
        guard = guard.replace(may_restart=guard.may_restart & ~restarts)
        return new.replace(epoch=epoch, safeguard=guard), Outcome(seen, accepted, G)

    def quasi_newton_query(self, state: OneCallState) -> tuple[Vector, Move]:
        assert state.metric is not None and not isinstance(self.penalty, Coupled)
        return quasi_newton.query(state.best, state.metric, state.trust, self.penalty)

    def quasi_newton_step(
        self,
        state: OneCallState,
        point: Point,
        move: Move,
        ceiling: Scalar = jnp.inf,
        noise: Scalar = 0.0,
    ) -> tuple[OneCallState, Outcome]:
        assert state.metric is not None
        new, outcome = self.consider(state, point, None, ceiling)
        seen, ends, on_face = outcome.seen, (state.best, point), self.penalty is not None
        metric, trust = quasi_newton.learn(
            state.metric, state.trust, move, ends, seen, outcome.accepted, on_face, noise
        )
        # Should the safeguard call for an epoch, it starts here with a step size that suits f.
        # A refused move may have measured the curvature far from x̄.
        eta = bounded(jnp.fmin(seen.lam, segment.opening_step(seen.x_norm, new.residual)))
        eta = jnp.where(outcome.accepted, eta, state.epoch.eta)
        epoch = state.epoch.replace(eta=eta, H=jnp.zeros_like(eta))
        guard = state.safeguard.observe(new.residual, True)
        return new.replace(metric=metric, trust=trust, epoch=epoch, safeguard=guard), outcome

    def consider(
        self,
        state: OneCallState,
        point: Point,
        xi: Vector | None,
        ceiling: Scalar = jnp.inf,
        slack: Scalar = 0.0,
    ) -> tuple[OneCallState, Outcome]:
        """Make the point x̄ if F is no higher there, which never harms the certificate.

        Where F's values rise by more than `ceiling` it is refused, whatever the gradients say.
        """
        h, h_value = None, state.penalty_value
        if self.penalty is not None:
            xi = vectors.sub(self.subgradient(point), point.grad) if xi is None else xi
            h_value = self.penalty.value(point.wide_x)
            h = Subgradient(xi, state.penalty_value, h_value)
        best = state.best
        seen = segment.measure(
            best, point, state.residual, self.value_eps, h, self._diagonal(state)
        )
        finite = jnp.isfinite(point.value) & jnp.isfinite(seen.residual + seen.s_norm + seen.sy)
        seen = seen._replace(delta_f=jnp.where(finite, seen.delta_f, jnp.inf))
        rise = (point.value - best.value) + (h_value - state.penalty_value)
        accepted = (seen.delta_f <= slack) & (rise <= ceiling)

        point = point.replace(grad=detach(point.grad, seen.is_rounding))
        G = point.grad if xi is None else vectors.add_scaled(point.grad, 1.0, xi)
        new = state.replace(best=point, penalty_value=h_value, residual=seen.residual)
        return vectors.where(accepted, new, state), Outcome(seen, accepted, G)

    def _diagonal(self, state: OneCallState) -> Vector | None:
        """The epoch's metric. Beside quasi-Newton steps it is Euclidean, as the proof needs."""
        if state.metric is None or not isinstance(self.penalty, Coupled) or self.penalty.is_custom:
            return None
        return self.penalty.admit(state.metric.diagonal)


def _times(diagonal: Vector | None, v: Vector) -> Vector:
    return v if diagonal is None else vectors.mul(diagonal, v)
