"""Whether a run has come to rest only because f's fall was lost in rounding.

Separated classes do that. The run has then travelled along a direction of recession, in which f
has lost the curvature that it once had. It is found here, and `tail` looks along it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import follow, only_if
from accgraal_jax._src.method.penalty import Penalty, Separable
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.metric import Metric
from accgraal_jax._src.newton import hessian, krylov, system
from accgraal_jax._src.newton.hessian import Curvature
from accgraal_jax._src.newton.system import NewtonSystem
from accgraal_jax._src.problem import Problem
from accgraal_jax._src.termination import constants as c
from accgraal_jax._src.termination import noise
from accgraal_jax._src.termination.tail import is_tail
from accgraal_jax._src.vectors import Vector, divide, largest, mul


def has_collapsed(start: Point, point: Point, D: Vector) -> Array:
    """Whether an entry has lost its curvature D on the way, which the Jacobi scaling hides."""
    eps, fall = c.eps(point.value.dtype), abs(start.value - point.value)

    def lost(D: Array, travel: Array, g0: Array) -> Array:
        # With its first slope, an entry would go much further now, and gain more than f has.
        further = D * abs(travel) <= eps**c.COLLAPSE * abs(g0)
        gains = c.MISMATCH * jnp.sqrt(D) * jnp.sqrt(fall) <= abs(g0)
        return jnp.where(further & gains, travel, 0)

    travel = vectors.sub(point.x, start.x)
    return largest(jax.tree.map(lost, D, travel, start.grad)) > 0


class Search(NamedTuple):
    found: Array
    evaluations: Array
    products: Array


def search(
    problem: Problem,
    start: Point,
    point: Point,
    step: Vector,
    curvature: Curvature,
    wanted: Array,
    ended: Array,
    budget: Array,
    seed: Array,
) -> Search:
    """Look back along the Newton step, which points down a tail for as long as that can be seen.

    Then look back to the start, and to zero, since a warm start may lie in the tail already.
    """
    dtype = point.value.dtype

    def look(carry: tuple[Array, Search]) -> tuple[Array, Search]:
        turn, total = carry
        # Each Newton step divides a tail's slope by e, so this goes back by all of its digits.
        behind = vectors.add_scaled(point.x, math.log(c.eps(dtype)), step)
        origin = vectors.where(turn == 0, behind, vectors.scale((turn == 1).astype(dtype), start.x))
        products = jnp.where(turn == 0, 0, budget)  # the step has no curved part to take out
        new = _search_from(origin, problem, point, curvature, ended, products, seed)
        return turn + 1, jax.tree.map(jnp.add, total, new)

    def going(carry: tuple[Array, Search]) -> Array:
        return wanted & ~carry[1].found & (carry[0] < jnp.where(largest(start.x) > 0, 3, 2))

    none = jnp.int32(0)
    first = jnp.where(largest(step) > 0, none, 1)
    blank = follow((first, Search(none > 0, none, none)), wanted)
    if problem.is_piecewise_quadratic:  # it attains any finite infimum, by Frank and Wolfe
        return blank[1]
    return lax.while_loop(going, look, blank)[1]


def _search_from(
    origin: Vector,
    problem: Problem,
    point: Point,
    curvature: Curvature,
    ended: Array,
    budget: Array,
    seed: Array,
) -> Search:
    """Along the flat part of the way travelled, and along its collapsed entries, which is exact."""
    H, D, u, metric, cancelled = curvature
    flat = c.flat_curvature(point.value.dtype, problem.has_hessian)
    travel = _unless_blocked(problem.penalty, vectors.sub(point.x, origin))
    first, first_H = problem.expand(problem.project(origin))

    def first_scaling(u: Vector) -> Vector:
        """Jacobi's at the origin, in which a collapsed entry is flat."""
        guess = jax.tree.map(jnp.ones_like, u)
        diagonal = hessian.estimate_diagonal(first_H, guess, seed).diagonal
        return cancelled.flatten(jax.tree.map(hessian.inverse_root, diagonal, u), diagonal)

    collapsed = has_collapsed(first, point, D)
    u = only_if(collapsed, first_scaling, u)
    here = system.at(point, H, problem.penalty, u)
    flat_part, products = _flat_part(here, metric, travel, D, first.grad, flat, budget)

    def if_collapsed(travel: Array, D: Array, u: Array) -> Array:
        return jnp.where(D * u * u <= flat**c.COLLAPSE, travel, 0)

    entries, looks = _unopposed(problem, point.x, jax.tree.map(if_collapsed, travel, D, u), first)
    flat_part = _unless_blocked(problem.penalty, flat_part)
    rays = jax.tree.map(lambda *rays: jnp.stack(rays), entries, flat_part)
    # Other entries may have pushed a tail's terms so deep that its own travel never meets them.
    ways = jax.tree.map(lambda *ways: jnp.stack(ways), travel, flat_part)
    residual = divide(here.rhs, here.scaling)

    def look_along(ray: tuple[Vector, Vector, Array]) -> tuple[Array, Array]:
        way, v, rounding = ray
        # High on an exponential a real rise would pass for noise, so x must have come to rest.
        rests = ended | (flat**0.5 * vectors.norm(mul(v, residual)) < rounding)
        excuse = jnp.where(rests, rounding + _borrowed_slope(v, here, D), 0)
        return is_tail(problem, point.x, origin, way, v, excuse)

    roundings = noise.in_slopes(problem, point, rays, seed)
    found, evaluations = lax.map(look_along, (ways, rays, roundings))
    products += jnp.where(collapsed, jnp.int32(hessian.PROBES), 0)
    looks += 1 + c.SAMPLES + jnp.sum(evaluations, dtype=jnp.int32)
    return Search(jnp.any(found), looks, products)


def _length(v: Vector, D: Vector) -> Array:
    """In scaled variables. A collapsed entry may be huge, but it adds little to a product."""
    return largest(mul(v, jax.tree.map(jnp.sqrt, D)))


def _borrowed_slope(v: Vector, here: NewtonSystem, D: Vector) -> Array:
    """What the ray's own rounding takes from the slope and curvature of the entries it moves."""
    off = c.RAY_ROUNDINGS * c.eps(vectors.real_dtype(v)) * _length(v, D)

    def terms(v: Array, slope: Array, D: Array, u: Array) -> tuple[Array]:
        unit = jnp.minimum(u, lax.rsqrt(D))  # u may be the origin's
        return (jnp.where(v == 0, 0, abs(slope) * (unit / u) + off * D * unit * unit),)

    return off * vectors.sums(terms, v, here.rhs, D, here.scaling)[0]


def _unopposed(problem: Problem, x: Vector, v: Vector, first: Point) -> tuple[Vector, Array]:
    """v without the entries that f pulls back far along it, and the evaluations made.

    By convexity, an entry that is a direction of recession by itself is pulled back nowhere.
    """
    faint = c.eps(first.value.dtype) ** c.COLLAPSE

    def unless_pulled_back(v: Array, slope: Array, first_slope: Array) -> Array:
        return jnp.where(jnp.sign(v) * slope > faint * abs(first_slope), 0, v)

    def drop(carry: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        v, _, count = carry
        far = problem.evaluate(problem.project(vectors.add_scaled(x, c.FAR, v)))
        kept = jax.tree.map(unless_pulled_back, v, far.grad, first.grad)
        dropped = vectors.sums(lambda v, kept: ((v != 0) & (kept == 0),), v, kept)[0]
        return kept, dropped > 0, count + 1

    start = follow((v, largest(v) > 0, jnp.int32(0)), v)
    v, _, count = lax.while_loop(lambda carry: carry[1], drop, start)
    return v, count


def _flat_part(
    here: NewtonSystem,
    metric: Metric,
    v: Vector,
    D: Vector,
    first_slope: Vector,
    flat: float,
    budget: Array,
) -> tuple[Vector, Array]:
    """What the shortest solution of Kw = Kv leaves out of v, and the products made."""
    way = here.free(divide(v, here.scaling))
    moving = jax.tree.map(lambda v: (v != 0).astype(v.dtype), v)
    learned = here._replace(held=None).preconditioner(metric)
    # A metric that has learned the faded curvature would take it for real, and would go far.
    step = mul(moving, learned(mul(moving, mul(here.scaling, first_slope))))
    helps = largest(step) <= c.MISMATCH * largest(way)

    def M(r: Vector) -> Vector:
        r = mul(moving, r)
        return vectors.where(helps, mul(moving, learned(r)), r)

    enough = flat * _length(v, D)
    weights = jax.tree.map(lambda w: jnp.full_like(w, 1 / enough), way)
    curved = krylov.solve(here.K, M, krylov.Task(M(here.K(way)), weights, budget), flat**c.FADED)
    return mul(here.scaling, here.free(vectors.sub(way, curved.solution))), curved.products + 1


def _unless_blocked(penalty: Penalty | None, v: Vector) -> Vector:
    """v without the entries that a bound or an L1 term would stop."""

    def one(v: Array, l1: Array, lower: Array, upper: Array) -> Array:
        return jnp.where((l1 > 0) | jnp.isfinite(jnp.where(v > 0, upper, lower)), 0, v)

    if isinstance(penalty, Separable):
        return jax.tree.map(one, v, penalty.l1, penalty.lower, penalty.upper)
    return v
