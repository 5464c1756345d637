"""The options that both drivers share."""

from accgraal_jax._src import metric as metrics
from accgraal_jax._src.method.penalty import Coupled, Penalty

VARIANTS = ("one_call", "paper")


def check(variant: str, metric: str | None, memory: int | None, penalised: bool) -> None:
    if variant not in VARIANTS:
        raise ValueError(f"Unknown variant {variant!r}. Use one of {VARIANTS}.")
    metrics.check(metric, memory)
    if variant == "paper" and (penalised or metric not in (None, "auto")):
        raise ValueError(
            "variant='paper' is Algorithm 1 exactly, so it takes no metric, bounds, prox or "
            "equality. Use variant='one_call'."
        )


def metric_for(metric: str | None, penalty: Penalty | None) -> str | None:
    """The richest metric, up to the one asked for, that the penalty allows."""
    if not isinstance(penalty, Coupled):
        return metric
    if metric in ("dense", "limited_memory"):
        raise ValueError(
            f"metric={metric!r} needs a separable penalty: bounds, l1 or elastic_net, with no "
            "equality. Use metric='auto'."
        )
    return "diagonal" if metric == "auto" else metric
