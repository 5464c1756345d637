"""When an epoch may end, and how far the next one may reach."""

import jax.numpy as jnp
from jax import Array

from accgraal_jax.method.segment import Segment
from accgraal_jax.records import Record

_FIRST_WINDOW = 64


class Watchdog(Record):
    """Forbids restarts, for ever longer stretches, while the residual fails to halve."""

    record: Array  # the residual to halve
    idle: Array  # steps since it was; negative while restarts are forbidden
    doublings: Array

    @property
    def allows_restart(self) -> Array:
        return self.idle >= 0

    def observe(self, residual: Array) -> "Watchdog":
        halved = (residual <= self.record / 2) | (self.record == 0)
        idle = jnp.where(halved & self.allows_restart, 0, self.idle + 1)
        window = _FIRST_WINDOW << self.doublings
        barks = idle >= window
        return Watchdog(
            record=jnp.where(halved, residual, self.record),
            idle=jnp.where(barks, -(window // 8), idle),
            doublings=jnp.where(barks, jnp.minimum(self.doublings + 1, 24), self.doublings),
        )


def is_wild(segment: Segment, accepted: Array) -> Array:
    """Whether a move went so far that it says nothing about f near x̄."""
    return ~accepted & (segment.bend > 20 * abs(segment.slope))


def next_reach(length: Array, planned: Array, accepted: Array, wild_run: Array) -> Array:
    """The longest first move for the next epoch, after a move of this length.

    Later members of a chain, and rounding, can shorten a move; `planned` is what we asked for.
    """
    planned = jnp.where(planned > 0, planned, length)
    moved = jnp.where(length > 0, jnp.fmin(length, planned), planned)
    shrink = jnp.where(wild_run > 0, 0.2 ** jnp.minimum(wild_run, 8).astype(length.dtype), 0.5)
    return jnp.where(accepted, 4 * jnp.maximum(length, planned), shrink * moved)
