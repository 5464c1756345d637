"""Preconditioned conjugate residuals, for a symmetric K that may be singular.

Unlike conjugate gradients it stays bounded when the right side has a part that K cannot reach,
and that part is what it leaves over.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.newton.linearisation import Operator
from accgraal_jax._src.termination.constants import LONG_STEP, PURE, PURIFYING
from accgraal_jax._src.vectors import Vector, add_scaled, ratio


class Solved(NamedTuple):
    solution: Vector
    image: Vector  # K·solution
    left: Vector  # M times the residual
    gain: Array  # Σ 1/θ over the Ritz values θ of MK, so at least 1/θ for the least
    flat: Array  # whether it stopped because K has no curvature along what is left
    finished: Array  # whether it stopped for that or because little was left
    products: Array


class Task(NamedTuple):
    """Solve Kx = b from `start` = Mb, until weights·M(b - Kx) has a norm within 1."""

    start: Vector
    weights: Vector
    budget: Array  # of products
    euclidean: Array | bool = False  # or else the largest entry


class _Iterate(NamedTuple):
    x: Vector
    Kx: Vector
    z: Vector
    Kz: Vector
    p: Vector
    Kp: Vector
    zKz: Array
    gain: Array
    p_gain: Array
    flat: Array
    products: Array


def solve(K: Operator, M: Operator, task: Task, flat_curvature: float) -> Solved:
    start, weights, budget, euclidean = task
    size = vectors.largest(start)
    weights = vectors.scale(size, weights)

    def is_small(z: Vector) -> Array:
        def terms(w: Array, z: Array) -> tuple[Array]:
            return (jnp.where(abs(w * z) <= 1, jnp.where(euclidean, (w * z) ** 2, 0), 2),)

        return vectors.sums(terms, weights, z)[0] <= 1

    def going(s: _Iterate) -> Array:
        return ~is_small(s.z) & ~s.flat & (s.products < budget) & jnp.isfinite(s.gain)

    def iterate(s: _Iterate) -> _Iterate:
        Kz = K(s.z)
        zKz, zz = vectors.sums(lambda z, Kz: (z * Kz, z * z), s.z, Kz)
        beta = ratio(zKz, s.zKz, 0.0)
        p, Kp, p_gain = add_scaled(s.z, beta, s.p), add_scaled(Kz, beta, s.Kp), 1 + beta * s.p_gain
        MKp = M(Kp)
        alpha = ratio(zKz, vectors.dot(Kp, MKp), jnp.nan)
        # What is left is purified for as long as that goes fast, and takes no long step.
        purifying = (zKz > PURE * flat_curvature * zz) & (beta < PURIFYING)
        purifying &= alpha < LONG_STEP * s.gain
        flat = (zKz <= flat_curvature * zz) & ~purifying
        alpha = jnp.where(flat, 0, alpha)
        x, Kx, z = (
            add_scaled(s.x, alpha, p),
            add_scaled(s.Kx, alpha, Kp),
            add_scaled(s.z, -alpha, MKp),
        )
        return _Iterate(
            x, Kx, z, Kz, p, Kp, zKz, s.gain + alpha * p_gain, p_gain, flat, s.products + 1
        )

    z = vectors.scale(ratio(1.0, size, 0.0), start)
    zeros, zero = vectors.scale(0.0, z), jnp.zeros_like(size)
    first = _Iterate(zeros, zeros, z, zeros, zeros, zeros, zero, zero, zero, zero > 0, 0 * budget)
    end = lax.while_loop(going, iterate, first)
    # Each iteration has added to x a multiple of what is flat in z. Together they make `gain`.
    drift = jnp.where(end.flat, end.gain, 0)
    return Solved(
        solution=vectors.scale(size, add_scaled(end.x, -drift, end.z)),
        image=vectors.scale(size, add_scaled(end.Kx, -drift, end.Kz)),
        left=vectors.scale(size, end.z),
        gain=end.gain,
        flat=end.flat,
        finished=end.flat | is_small(end.z),
        products=end.products,
    )


Stage = Callable[[list[Solved], Any], tuple[Task, Any]]


def solve_in_turn(
    K: Operator, M: Operator, stages: Sequence[Stage], notes: Any, flat_curvature: float
) -> tuple[list[Solved], Any]:
    """Several solves with one copy of K in the program.

    Each stage makes its task from the solves before it, and may change the notes.
    """

    def split(stacked: Solved) -> list[Solved]:
        return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(len(stages))]

    def turn(number: Array, carry: tuple[Solved, Any]) -> tuple[Solved, Any]:
        done, notes = carry
        task, notes = lax.switch(number, stages, split(done), notes)
        new = solve(K, M, task, flat_curvature)
        return jax.tree.map(lambda all, new: all.at[number].set(new), done, new), notes

    vector, _, count, *_ = stages[0]([], notes)[0]
    number = jnp.zeros((), vectors.real_dtype(vector))
    blank = Solved(vector, vector, vector, number, number > 0, number > 0, count)
    stacked = jax.tree.map(lambda leaf: jnp.stack([jnp.zeros_like(leaf)] * len(stages)), blank)
    done, notes = lax.fori_loop(0, len(stages), turn, follow((stacked, notes), vector))
    return split(done), notes
