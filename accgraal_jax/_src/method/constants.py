"""The constants of the paper's variant, and the conditions under which its proof holds."""

from typing import NamedTuple

from accgraal_jax._src.control import known
from accgraal_jax._src.vectors import Scalar

_SLACK = 1e-6  # lets constants that were rounded to float32 meet a condition with equality


class PaperConstants(NamedTuple):
    theta: Scalar
    gamma: Scalar
    nu: Scalar


def paper_constants(
    theta: Scalar | None = None, gamma: Scalar | None = None, nu: Scalar | None = None
) -> PaperConstants:
    theta = 3.0 if theta is None else theta
    gamma = 0.1 if gamma is None else gamma
    require_positive(theta=theta, gamma=gamma, nu=nu)
    largest_nu = gamma / (4 * theta * (1 + gamma) ** 2)
    nu = largest_nu if nu is None else nu
    if known(theta, gamma):
        t = theta / (1 + theta)
        largest_gamma = (t + t**2 - 1) / (2 + 2 * t**2)
        if gamma > largest_gamma * (1 + _SLACK):
            raise ValueError(
                "The proof needs 1 + 2γ + 2γt² ≤ t + t² with t = θ/(1+θ). "
                f"At theta={theta} that means gamma ≤ {largest_gamma:.4g}, got {gamma}. "
                "Raise theta (it must exceed 1.618) or lower gamma."
            )
        if known(nu) and nu > largest_nu * (1 + 1e-4):
            raise ValueError(
                f"The proof needs 4νθ(1+γ)² ≤ γ, that is nu ≤ {largest_nu:.6g}, got {nu}. "
                "Lower nu or leave it unset."
            )
    return PaperConstants(theta=theta, gamma=gamma, nu=nu)


def require_positive(**values: Scalar | None) -> None:
    for name, value in values.items():
        if value is not None and known(value) and not 0 < value < float("inf"):
            raise ValueError(f"{name} must be positive and finite, got {value}.")
