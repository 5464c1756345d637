"""Equality constraints Ax = b, within bounds and under an L1 penalty.

For the right multipliers λ, the prox is the separable one at v - steps·Aᵀλ. Newton's method on the
dual finds them, with a line search. Each iteration is a guess at which entries are held.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow
from accgraal_jax._src.method.penalty import Coupled, Separable
from accgraal_jax._src.precision import times
from accgraal_jax._src.vectors import Vector, ratio, ravel

MOST_ROWS = 1024
_MOST_ITERATIONS, _BISECTIONS = 200, 16
_RELAXATION = 0.03  # of the damping, after a whole step
_DEPENDENT = 0.75  # the share of its digits that a redundant row loses against the others
_MET = 0.6  # the share of the digits to which redundant rows must agree
_MARGIN, _LEAST_MARGIN = 1e-2, 1e-9  # of its distance from a bound, that a start keeps if it can


def constrained(separable: Separable, A: Array, b: Array) -> Coupled:
    lower, unravel = ravel_pytree(separable.lower)
    upper, l1, eps = ravel(separable.upper), ravel(separable.l1), float(jnp.finfo(A.dtype).eps)
    even = _unit_rows(_unit_rows(lax.stop_gradient(A)).T).T
    independent = jnp.diagonal(_whitening(even)) > 0
    rows = jnp.where(independent[:, None], A, 0), jnp.where(independent, b, 0)

    def prox(v: Vector, steps: Vector) -> Vector:
        return unravel(_prox(*rows, Separable(l1, None, lower, upper), ravel(v), ravel(steps)))

    def project(x: Vector) -> Vector:
        """A start off its bounds stays off them, since f may be singular there, as entropy is."""
        start = jnp.clip(ravel(x), lower, upper)

        def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            margin = jnp.where(carry[0] > _LEAST_MARGIN, carry[0], 0)
            limits = (
                jnp.where(jnp.isfinite(limit), limit + margin * (start - limit), limit)
                for limit in (lower, upper)
            )
            found = _prox(*rows, Separable(0 * l1, None, *limits), start, 1 + 0 * l1)
            return margin**2, found

        def failed(carry: tuple[Array, Array]) -> Array:
            return (carry[0] > 0) & jnp.isnan(jnp.sum(carry[1]))

        first = jnp.asarray(_MARGIN, A.dtype), start + jnp.nan
        found = lax.while_loop(failed, attempt, follow(first, (rows, start)))[1]
        return unravel(jnp.where(jnp.isnan(found), start, found))

    def is_feasible(x: Vector) -> Array:
        x = ravel(x)
        size = times(abs(A), eps**_MET * abs(x) + 16 * eps * jnp.max(abs(x))) + eps**_MET * abs(b)
        return jnp.all((abs(times(A, x) - b) <= size) & jnp.isfinite(size))

    return Coupled(
        separable.value,
        prox,
        admit=lambda diagonal: diagonal,
        project=project,
        l2=separable.l2,
        is_valid=separable.is_valid,
        is_feasible=is_feasible,
    )


class _Dual(NamedTuple):
    multipliers: Array
    shifted: Array  # v - steps·Aᵀλ
    x: Array
    residual: Array  # Ax - b, the dual's gradient
    damping: Array  # the weight of held entries in the dual's Hessian; so much of a step is safe
    iterations: Array


@jax.jit
def _prox(A: Array, b: Array, box: Separable, v: Array, steps: Array) -> Array:
    """NaN if the constraints cannot be met."""
    dual, met = _solve_dual(*lax.stop_gradient((A, b, v, steps, box)))
    # One more Newton step, from multipliers that count as constants, has the exact derivative.
    shifted = v - steps * times(dual.multipliers, A)
    x = box.prox(dual.shifted + (shifted - lax.stop_gradient(shifted)), steps)
    weights = jnp.where(_is_free(box, dual.x), steps, 0)
    T = _whitening(lax.stop_gradient(A * jnp.sqrt(weights)[None, :]))
    change = lax.custom_linear_solve(
        lambda d: times(A, weights * times(d, A)),
        times(A, x) - b,
        lambda _, r: times(times(T, r), T),
        symmetric=True,
    )
    return jnp.where(met, box.confine(x - weights * times(change, A)), jnp.nan)


def _solve_dual(A: Array, b: Array, v: Array, steps: Array, box: Separable) -> tuple[_Dual, Array]:
    eps, units = float(jnp.finfo(v.dtype).eps), jnp.sqrt(steps)

    def at(multipliers: Array, shifted: Array, damping: Any, iterations: Any) -> _Dual:
        x = box.prox(shifted, steps)
        return _Dual(multipliers, shifted, x, times(A, x) - b, damping, iterations)

    def is_met(dual: _Dual) -> Array:
        size = jnp.max(abs(jnp.where(_is_free(box, dual.x), dual.shifted, dual.x)) / units)
        terms = jnp.minimum(units * size, jnp.max(abs(dual.x)))
        return jnp.all(abs(dual.residual) <= 8 * eps * (times(abs(A), terms) + abs(b)))

    def going(dual: _Dual) -> Array:
        return (
            ~is_met(dual) & (dual.iterations < _MOST_ITERATIONS) & jnp.isfinite(dual.residual).all()
        )

    def iterate(old: _Dual) -> _Dual:
        weights = jnp.where(_is_free(box, old.x), units, jnp.sqrt(old.damping) * units)
        T = _whitening(A * weights[None, :])
        d = times(times(T, old.residual), T)
        normal, promised = times(d, A), jnp.sum(d * old.residual)

        def slope(t: Array) -> Array:
            x = box.prox(old.shifted - t * steps * normal, steps)
            return promised + jnp.sum(normal * (x - old.x))

        def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            t = jnp.sqrt(low) * jnp.sqrt(high)
            return vectors.where(slope(t) > 0, (t, high), (low, t))

        # A step that overshoots stops just past the top, so that the entry in its way is freed.
        whole = jnp.ones_like(promised)
        looks = jnp.where(slope(whole) < -promised / 4, jnp.int32(_BISECTIONS), 0)
        t = lax.fori_loop(0 * looks, looks, bisect, follow((old.damping, whole), d))[1]
        # With too little damping, a row whose entries are all held passes for redundant.
        lost = jnp.any((jnp.diagonal(T) == 0) & jnp.any(A != 0, axis=1))
        factor = jnp.where(lost, 1 / _RELAXATION, _RELAXATION * lax.rsqrt(t))
        damping = jnp.clip(factor * old.damping, eps**3, 1)
        shifted = old.shifted - t * steps * normal
        return at(old.multipliers + t * d, shifted, damping, old.iterations + 1)

    first = at(0 * b, v, jnp.asarray(0.01, v.dtype), jnp.int32(0))
    dual = lax.while_loop(going, iterate, follow(first, first.residual))
    return dual, is_met(dual)


def _is_free(box: Separable, x: Array) -> Array:
    return (box.lower < x) & (x < box.upper) & ((x != 0) | (box.l1 == 0))


def _unit_rows(A: Array) -> Array:
    return ratio(A, jnp.max(abs(A), axis=1, keepdims=True), 0.0)


@jax.jit
def _whitening(A: Array) -> Array:
    """The T that makes each row of TA orthonormal, or zero if it is redundant.

    By Gram and Schmidt, twice over. Forming AAᵀ would lose twice the digits.
    """
    count, size = A.shape
    scales = ratio(1.0, jax.vmap(vectors.norm)(A), 0.0)
    rows = scales[:, None] * jnp.concatenate([A, jnp.eye(count, dtype=A.dtype)], axis=1)

    def add(number: Array, done: Array) -> Array:
        row = rows[number]
        for _ in range(2):
            row -= times(times(done, jnp.where(jnp.arange(size + count) < size, row, 0)), done)
        norm = jnp.sqrt(jnp.sum(row[:size] ** 2))
        row = jnp.where(norm > float(jnp.finfo(A.dtype).eps) ** _DEPENDENT, row / norm, 0)
        return lax.dynamic_update_index_in_dim(done, row, number, 0)

    return lax.fori_loop(0, count, add, 0 * rows)[:, size:]
