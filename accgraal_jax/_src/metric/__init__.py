"""Learned approximations M of the inverse Hessian. The Euclidean metric is `None`.

A metric sees only secant pairs, and any Hessian that it is handed.
"""

from accgraal_jax._src import vectors
from accgraal_jax._src.metric.dense import Dense
from accgraal_jax._src.metric.diagonal import Diagonal
from accgraal_jax._src.metric.limited_memory import Factored as Factored
from accgraal_jax._src.metric.limited_memory import LimitedMemory
from accgraal_jax._src.vectors import Vector

Learned = Diagonal | Dense | LimitedMemory
Metric = Learned | None

NAMES = (None, "auto", "diagonal", "dense", "limited_memory")
DENSE_LIMIT = 4096
_CACHED = 2**13  # vectors this short stay in cache, so that more pairs cost little
_AUTO_DENSE = 256
_AUTO_DENSE_WITH_FACES = 128  # each variable on a face costs a rank-one update a step


def check(name: object, memory: object) -> None:
    if name not in NAMES:
        raise ValueError(f"Unknown metric {name!r}. Use one of {NAMES}.")
    if memory is not None and not (isinstance(memory, int) and 1 <= memory <= 1000):
        raise ValueError(f"memory must be an integer from 1 to 1000, got {memory!r}.")


def create(
    name: str | None, x: Vector, memory: int | None, *, faces: bool, work: float | None = None
) -> Metric:
    """An unseeded metric for unknowns like x.

    `work` is the objective's arithmetic per unknown, if known: a costly objective pays for
    more pairs. `faces` says that steps will be confined by bounds or an L1 penalty.
    """
    size = vectors.size(x)
    if name == "auto":
        limit = _AUTO_DENSE_WITH_FACES if faces else _AUTO_DENSE
        name = "dense" if size <= limit and memory is None else "limited_memory"
    if name is None:
        return None
    if name == "diagonal":
        return Diagonal.empty(x)
    if name == "limited_memory":
        least = 1 if size > _CACHED else 32 if faces else 8  # enough to span a sparse answer
        pairs = 10 if work is None else int(min(max(work / 32, least), 64))
        return LimitedMemory.empty(x, memory or pairs)
    if size > DENSE_LIMIT:
        raise ValueError(
            f"metric='dense' is limited to {DENSE_LIMIT} unknowns, got {size}. "
            "Use metric='limited_memory' or 'auto'."
        )
    return Dense.empty(x)
