"""Algorithm 1 of Borodich and Kovalev, under the paper's names."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.control import detach
from accgraal_jax._src.method import segment
from accgraal_jax._src.method.constants import PaperConstants
from accgraal_jax._src.method.segment import Point, bounded, scaled
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Scalar, Vector


class PaperState(Saved):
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
        value_eps: float | None,
    ) -> PaperState:
        theta, gamma, nu = self.constants
        seeded = state.count > 0
        ahead = segment.measure(state.bar, tilde, vectors.norm1(state.bar.grad), value_eps)
        finite = finite & jnp.isfinite(ahead.residual + ahead.s_norm)
        settled = seeded & ahead.is_rounding
        tilde = tilde.replace(grad=detach(tilde.grad, settled))

        lam = jnp.minimum(state.lam_behind, ahead.lam)
        age = vectors.ratio(state.H_before, state.eta_before, 1.0)
        eta = jnp.fmin((1 + gamma) * state.eta, scaled(nu * age, lam))
        eta = bounded(eta)
        H = state.H + eta
        beta = vectors.ratio(eta, state.alpha * H, 1.0)
        beta = jnp.where(eta == (1 + gamma) * state.eta, 1, beta)
        x, bar, eta_before, H_before = state.x, state.bar, state.eta, state.H

        # Ours: a step out of f's domain, or a first step so far up a wall that η collapses,
        # starts the algorithm again from x̄ with a shorter step.
        wall = (state.eta == state.H) & (ahead.sy > 1e4 * abs(ahead.slope))
        retreats = seeded & (~finite | state.restarting | wall | ~jnp.isfinite(ahead.sy))
        starts = ~seeded | retreats
        tilde = vectors.where(retreats, bar, tilde)
        first = segment.opening_step(ahead.x_norm, (1 + theta) * ahead.residual)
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
        behind = segment.measure(bar_next, tilde, vectors.norm1(tilde.grad), value_eps)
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
            lam_behind=behind.lam,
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
    point = point.replace(
        value=jnp.where(altered, jnp.nan, point.value),
        grad=vectors.where(altered, vectors.blend(beta, tilde.grad, bar.grad), point.grad),
    )
    return vectors.where(beta == 1, tilde, point), altered
