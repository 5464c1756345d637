"""Algorithm 1 of Borodich and Kovalev, under the paper's names."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method import segment
from accgraal_jax.method.constants import PaperConstants
from accgraal_jax.method.epoch import bounded
from accgraal_jax.method.segment import Point
from accgraal_jax.records import Record
from accgraal_jax.vectors import Scalar, Vector


class PaperState(Record):
    """The state while x̃_{k+1} awaits its evaluation."""

    count: Array  # finite evaluations of x̃ taken in
    x: Vector  # x_{k+1}
    x_tilde: Vector  # x̃_{k+1}
    bar: Point  # x̄_{k+1}
    alpha: Array  # α_{k+1}
    eta: Array  # η_k
    eta_before: Array  # η_{k-1}
    H: Array  # H_k
    H_before: Array  # H_{k-1}
    lam_behind: Array  # Λ(x̄_{k+1}; x̃_k)
    curvature: Array  # λ_k
    restarting: Array  # whether x̄_{k+1} was not finite, so that `bar` is still x̄_k
    altered: Array  # whether the gradients handed in are not those of the objective


@dataclass(frozen=True)
class Paper:
    """Each `absorb` is one iteration: it is given x̃'s evaluation, and evaluates x̄ itself."""

    constants: PaperConstants
    initial_step: Scalar | None = None

    def init(self, x: Vector) -> PaperState:
        names = "alpha", "eta", "eta_before", "H", "H_before", "lam_behind", "curvature"
        return PaperState(
            count=jnp.zeros((), jnp.int32),
            x=segment.wide_zeros(x),
            x_tilde=vectors.cast_like(segment.unseeded(x).x, segment.wide_zeros(x)),
            bar=segment.unseeded(x),
            restarting=jnp.zeros((), bool),
            altered=jnp.zeros((), bool),
            **{name: jnp.zeros((), vectors.real_dtype(x)) for name in names},
        )

    def absorb(
        self,
        state: PaperState,
        tilde: Point,
        finite: Array,
        evaluate: Callable[[Vector], Point],
        value_eps: float = 0.0,
    ) -> PaperState:
        theta, gamma, nu = self.constants
        seeded = state.count > 0
        ahead = segment.measure(state.bar, tilde, vectors.length(state.bar.grad), None, value_eps)
        finite = finite & jnp.isfinite(ahead.grad_length + ahead.length)

        lam = jnp.minimum(state.lam_behind, ahead.curvature)
        eta = jnp.fmin((1 + gamma) * state.eta, nu * (state.H_before / state.eta_before) * lam)
        eta = bounded(eta)
        H = state.H + eta
        beta = jnp.where(eta == (1 + gamma) * state.eta, 1, eta / (state.alpha * H))
        x, bar, eta_before, H_before = state.x, state.bar, state.eta, state.H

        # Ours: a step out of f's domain, or a first step so far up a wall that η collapses,
        # starts the algorithm again from x̄ with a shorter step.
        wall = (state.eta == state.H) & (ahead.bend > 1e4 * abs(ahead.slope))
        retreats = seeded & (~finite | state.restarting | wall | ~jnp.isfinite(ahead.bend))
        starts = ~seeded | retreats
        tilde = vectors.where(retreats, bar, tilde)
        first = vectors.ratio(ahead.opening / (1 + theta), ahead.grad_length, 1.0)
        first = first if self.initial_step is None else jnp.asarray(self.initial_step, eta.dtype)
        eta_0 = bounded(jnp.where(seeded, state.eta / 5, first))
        x_tilde = vectors.cast_like(tilde.x, x)
        x, bar, eta, H, eta_before, H_before, beta = vectors.where(
            starts,
            (x_tilde, tilde, eta_0, eta_0, eta_0, eta_0, jnp.ones_like(beta)),
            (x, bar, eta, H, eta_before, H_before, beta),
        )

        alpha = (1 + gamma) * eta / (H + (1 + gamma) * eta)
        x_next = vectors.add_scaled(x, -eta, tilde.grad)
        x_bar = vectors.where(
            beta == 1, x_tilde, vectors.blend(beta, x_tilde, vectors.cast_like(bar.x, x))
        )
        x_hat = vectors.add_scaled(x_next, theta, vectors.sub(x_next, x))
        x_tilde_next = vectors.blend(alpha, x_hat, x_bar)

        bar_next, altered = _reconcile(
            evaluate(vectors.cast_like(x_bar, bar.x)), tilde, bar, beta, state.altered
        )
        behind = segment.measure(bar_next, tilde, vectors.length(tilde.grad), None, value_eps)
        bar_finite = jnp.isfinite(behind.slope) & (jnp.isfinite(bar_next.value) | altered)
        new = PaperState(
            count=jnp.minimum(state.count, 2**30) + 1,
            x=x_next,
            x_tilde=x_tilde_next,
            bar=vectors.where(bar_finite, bar_next, bar),
            alpha=alpha,
            eta=eta,
            eta_before=eta_before,
            H=H,
            H_before=H_before,
            lam_behind=behind.curvature,
            curvature=jnp.where(starts, jnp.inf, lam),
            restarting=~bar_finite,
            altered=altered,
        )
        return vectors.where(seeded | finite, new, state)


def _reconcile(
    point: Point, tilde: Point, bar: Point, beta: Array, altered: Array
) -> tuple[Point, Array]:
    """The evaluation to use for x̄_{k+1}, which is x̃_k itself when β = 1.

    Two different gradients at that one point mean that an earlier member of a chain alters
    them. From then on x̄'s gradient is interpolated, which is exact for quadratics.
    """
    mismatch, size = vectors.sums(lambda a, b: (abs(a - b), abs(b)), point.grad, tilde.grad)
    altered = altered | ((beta == 1) & (mismatch > 0.01 * size))
    interpolated = Point(
        x=point.x, value=point.value * jnp.nan, grad=vectors.blend(beta, tilde.grad, bar.grad)
    )
    return vectors.where(beta == 1, tilde, vectors.where(altered, interpolated, point)), altered
