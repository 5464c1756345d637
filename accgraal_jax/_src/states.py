"""The two states that users hold and save, in format 2."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method import segment
from accgraal_jax._src.method.epoch import Epoch
from accgraal_jax._src.method.one_call import OneCallState
from accgraal_jax._src.method.paper import PaperState
from accgraal_jax._src.method.quasi_newton import Move, Trust
from accgraal_jax._src.method.safeguard import Safeguard
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Vector

VERSION = 2


class TransformState(Saved):
    """The state of `accgraal`, while a query awaits its evaluation."""

    version: Array
    count: Array  # evaluations taken in
    returns_to_best: Array  # whether the parameters are no query of ours, as after a migration
    method: OneCallState
    xi: Vector | None  # ξ at the query, if there is a prox
    move: Move  # to the query, if it is a quasi-Newton step

    @classmethod
    def blank(cls, x: Vector, metric: Metric, has_prox: bool) -> Self:
        def zero() -> Array:  # each leaf has its own buffer, so that the state can be donated
            return jnp.zeros((), vectors.real_dtype(x))

        method = OneCallState(
            best=segment.unseeded(x),
            penalty_value=zero(),
            residual=zero(),
            epoch=Epoch(x=segment.wide_zeros(x), eta=zero() + 1, H=zero()),
            safeguard=Safeguard.start(zero(), True),
            metric=metric,
            trust=Trust(step=zero(), radius=zero(), shrink=zero()),
        )
        return cls(
            version=jnp.int32(VERSION),
            count=jnp.int32(0),
            returns_to_best=jnp.zeros((), bool),
            method=method,
            xi=segment.wide_zeros(x) if has_prox else None,
            move=Move(norm=zero(), decrement=zero()),
        )


class Patience(Saved):
    """What `minimize` remembers in order to give up, so that many short calls end as one would."""

    age: Array  # steps, over all calls
    idle: Array  # grows with each round that makes no progress
    error: Array  # the error estimate at the last progress


class SolverState(Saved):
    """What `minimize` continues from: the method's own state, and nothing of the loop's."""

    version: Array
    method: OneCallState  # the best point, the metric and the momentum
    paper: PaperState | None
    patience: Patience
