"""When Accelerated GRAAL may restart, and when it takes over from quasi-Newton steps.

Both hang on one event, that the residual has halved. It can happen only a logarithmic number of
times, which is why neither spoils the proved rate.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from accgraal_jax._src.records import Saved

FIRST_WINDOW = 64
ACCELERATED_SHARE = 4  # its window is this many times shorter than that of quasi-Newton steps


class Safeguard(Saved):
    record: Array  # the residual when it last halved
    may_restart: Array  # whether it has halved since the last restart
    accelerated: Array  # whether Accelerated GRAAL is taking the steps
    idle: Array  # steps since the residual halved or the method changed
    window: Array  # how many of those quasi-Newton steps may take

    @classmethod
    def start(cls, residual: Array, accelerated: bool) -> Self:
        no, zero = jnp.zeros_like(residual, bool), jnp.zeros_like(residual, jnp.int32)
        return cls(
            record=residual,
            may_restart=jnp.zeros_like(no),
            accelerated=no | accelerated,
            idle=jnp.zeros_like(zero),
            window=zero + FIRST_WINDOW,
        )

    def observe(self, residual: Array, alternates: bool) -> Self:
        """Take in the residual at x̄ after a step. A method that fails to halve it gives way."""
        halved = residual <= self.record / 2
        new = self.replace(
            record=jnp.where(halved, residual, self.record), may_restart=self.may_restart | halved
        )
        if not alternates:
            return new
        idle = jnp.where(halved, 0, self.idle + 1)
        failed = jnp.where(self.accelerated, ACCELERATED_SHARE * idle, idle) >= self.window
        doubles = failed & self.accelerated & (self.window < 2**29)
        return new.replace(
            accelerated=self.accelerated ^ failed,
            idle=jnp.where(failed, 0, idle),
            window=jnp.where(doubles, 2 * self.window, self.window),
        )

    def hand_over(self, wanted: Array) -> Self:
        """To Accelerated GRAAL, ahead of its turn."""
        idle = jnp.where(wanted & ~self.accelerated, 0, self.idle)
        return self.replace(accelerated=self.accelerated | wanted, idle=idle)
