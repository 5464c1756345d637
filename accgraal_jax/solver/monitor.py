"""The run's own estimate of its error, and the signs that it can do no better.

A stage ends when the residual has fallen tenfold. How far x moved for that fall says how far
the remaining residual leaves it from a minimiser.
"""

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import vectors
from accgraal_jax.method.segment import Segment
from accgraal_jax.records import Record
from accgraal_jax.vectors import Vector


class Monitor(Record):
    unit: Vector  # about 1/√Hᵢᵢ: residuals are multiplied by it, and moves divided
    anchor: Vector  # x̄ when the stage began
    anchor_residual: Array
    residual: Array
    sensitivity: Array  # relative error per unit of residual
    wander: Array  # the relative move since the stage began
    stride: Array  # the last stage's move per factor e of residual
    extent: Array  # ‖x̄‖₁ when the stage began
    drift: Array  # recent stages in which x̄ went outwards with no shorter stride
    floor_hits: Array  # moves of a few roundings that changed the residual markedly
    record_residual: Array  # the residual and value at the last sign of progress
    record_value: Array
    record_fall: Array
    record_age: Array
    fall: Array  # of the value since the start, by the gradients where values are too coarse
    age: Array

    @classmethod
    def start(cls, x: Vector) -> "Monitor":
        zero, count = jnp.zeros((), vectors.real_dtype(x)), jnp.zeros((), jnp.int32)
        return cls(
            unit=jax.tree.map(jnp.ones_like, x),
            anchor=x,
            anchor_residual=zero,
            residual=zero,
            sensitivity=zero,
            wander=zero,
            stride=zero,
            extent=zero,
            drift=count,
            floor_hits=count,
            record_residual=zero + jnp.inf,
            record_value=zero + jnp.inf,
            record_fall=zero,
            record_age=count,
            fall=zero,
            age=count,
        )

    @property
    def error(self) -> Array:
        return self.sensitivity * self.residual

    def observe(
        self, x: Vector, magnitude: Vector, value: Array, residual: Vector, seen: Segment
    ) -> tuple["Monitor", Array]:
        """Take in x̄ after a step. Also returns whether a stage has ended."""

        def terms(u: Array, anchor: Array, x: Array, m: Array, r: Array) -> tuple[Array, ...]:
            move = abs(x - anchor)
            return abs(r) * u, move / u, m / u, abs(r), move, abs(x)

        size, moved, scale, plain_size, plain_move, extent = vectors.sums(
            terms, self.unit, self.anchor, x, magnitude, residual
        )
        eps = jnp.finfo(size.dtype).eps
        ended = (size <= self.anchor_residual / 10) & (size > 0)
        begins = ended | (self.age == 0)
        wander = vectors.ratio(moved, scale, 0.0)
        sensitivity = jnp.maximum(wander / (self.anchor_residual - size), 0.3 * self.sensitivity)
        stride = plain_move / jnp.log(self.anchor_residual / size)
        outwards = (stride >= self.stride / 2) & (extent > self.extent + plain_move / 4)
        drift = jnp.where(
            outwards, self.drift + 1, jnp.where(stride < self.stride / 20, 0, 3 * self.drift // 4)
        )
        on_floor = (seen.length <= 8 * eps * seen.x_length) & (seen.change >= plain_size / 10)
        fall = self.fall - seen.rise
        progress = (
            (size <= self.record_residual / 2)
            | (value < self.record_value - 8 * eps * abs(value))
            | (fall > 1.001 * self.record_fall + eps**1.5 * abs(value))
        )
        return Monitor(
            unit=self.unit,
            anchor=vectors.where(begins, x, self.anchor),
            anchor_residual=jnp.where(begins, size, self.anchor_residual),
            residual=size,
            sensitivity=jnp.where(ended, sensitivity, self.sensitivity),
            wander=jnp.where(begins, 0, wander),
            stride=jnp.where(ended, stride, self.stride),
            extent=jnp.where(begins, extent, self.extent),
            drift=jnp.where(ended, drift, self.drift),
            floor_hits=jnp.where(
                begins, 0, jnp.where(on_floor, self.floor_hits + 1, self.floor_hits)
            ),
            record_residual=jnp.where(
                progress, jnp.minimum(size, self.record_residual), self.record_residual
            ),
            record_value=jnp.where(progress, value, self.record_value),
            record_fall=jnp.where(progress, fall, self.record_fall),
            fall=fall,
            record_age=jnp.where(progress & (size > 0), self.age, self.record_age),
            age=self.age + 1,
        ), ended

    def in_units(self, unit: Vector, residual: Vector) -> "Monitor":
        """The same account in new units."""
        size = vectors.length(vectors.mul(unit, residual))
        factor = jnp.where(size > 0, vectors.ratio(size, self.residual, 1.0), 1)
        return self.replace(
            unit=unit,
            residual=size,
            anchor_residual=factor * self.anchor_residual,
            record_residual=factor * self.record_residual,
            sensitivity=self.sensitivity / factor,
        )
