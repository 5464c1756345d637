"""Quasi-Newton steps x̄ - t·Mḡ, held by a trust radius in place of a line search."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src import vectors
from accgraal_jax._src.control import detach
from accgraal_jax._src.method.penalty import Separable, is_held
from accgraal_jax._src.method.segment import Point, Segment, bounded
from accgraal_jax._src.metric import Dense, Learned
from accgraal_jax._src.metric.diagonal import Secant
from accgraal_jax._src.records import Saved
from accgraal_jax._src.vectors import Scalar, Vector

# These are heuristics.
_FAR = 20  # times too long or too short, for a move
# A zero is released once it pulls, per unit of its L1 strength,
_ADMISSION = 0.7  # nearly as hard as any entry
_UNFINISHED = 2  # and clearly harder than those already free


class Trust(Saved):
    step: Array  # the largest t: 1, unless M's overall size is unknown
    radius: Array  # on the move's 1-norm
    shrink: Array  # the factor on the radius if the next move overshoots


class Move(Saved):
    """What a query intended. Later members of a chain, and rounding, can shorten it."""

    norm: Array
    decrement: Array  # ⟨ḡ, Mḡ⟩, the squared Newton decrement


def query(
    best: Point, metric: Learned, trust: Trust, penalty: Separable | None
) -> tuple[Vector, Move]:
    """With a penalty the move keeps to one face, where the penalty is linear."""
    x_bar, slope = best.wide_x, best.grad
    if penalty is None:
        d = vectors.scale(-1.0, metric.apply(slope))
    else:
        slope, lower, upper = penalty.face(x_bar, slope)
        room = vectors.sub(lower, x_bar), vectors.sub(upper, x_bar)
        if not isinstance(metric, Dense):
            slope = _admit_few(x_bar, slope, lower, upper, penalty.l1)
        d = metric.descend_within(slope, *room)
    norm, decrement = vectors.sums(lambda d, g: (abs(d), -d * g), d, slope)
    descends = (decrement >= 0) & (norm < jnp.inf)
    t = vectors.ratio(
        trust.radius, jnp.where(trust.step * norm > trust.radius, norm, 0), trust.step
    )
    d = jax.tree.map(lambda d: jnp.where(descends, t * d, 0), d)
    x_tilde = vectors.add_scaled(x_bar, 1.0, d)
    if penalty is not None:
        x_tilde = jax.tree.map(_land, x_tilde, d, lower, upper, *room)
    return x_tilde, Move(norm=jnp.where(descends, t * norm, trust.radius / 4), decrement=decrement)


def _admit_few(x: Vector, slope: Vector, lower: Vector, upper: Vector, l1: Vector) -> Vector:
    """Release only the zeros that pull hardest. All at once would make a wide lasso dense."""

    def pull(x: Array, slope: Array, lower: Array, upper: Array, l1: Array) -> Array:
        return jnp.where(is_held(x, slope, lower, upper), 0, vectors.ratio(abs(slope), l1, 0.0))

    def admit(x: Array, slope: Array, l1: Array, pull: Array) -> Array:
        return jnp.where((x == 0) & (l1 > 0) & (pull < least), 0, slope)

    pulls = jax.tree.map(pull, x, slope, lower, upper, l1)
    unfinished = vectors.largest(jax.tree.map(lambda x, pull: jnp.where(x == 0, 0, pull), x, pulls))
    least = jnp.maximum(_ADMISSION * vectors.largest(pulls), _UNFINISHED * unfinished)
    return jax.tree.map(admit, x, slope, l1, pulls)


def _land(x: Array, move: Array, lower: Array, upper: Array, below: Array, above: Array) -> Array:
    """Put entries that reach a limit exactly on it."""
    inside = jnp.clip(x, lower, upper)
    return jnp.where(move <= below, lower, jnp.where(move >= above, upper, inside))


def learn(
    metric: Learned,
    trust: Trust,
    move: Move,
    ends: tuple[Point, Point],
    seen: Segment,
    accepted: Array,
    on_face: bool,
    noise: Scalar,
) -> tuple[Learned, Trust]:
    """The metric and the trust radius after the move between `ends`.

    A slope is rounding if it would gain only `noise` over a move as long as x.
    """
    metric, trust, move, ends, seen = detach((metric, trust, move, ends, seen), seen.is_settling)
    # A move that was far too long says nothing about f near x̄.
    overshot = ~accepted & ~(abs(seen.sy) <= _FAR * abs(seen.slope)) | ~jnp.isfinite(seen.delta_f)
    # Learning from a move that was far too short, on a slope that is rounding, would drift
    # along a flat direction. ⟨s, M⁻¹s⟩ is slope²/decrement.
    stiff = vectors.ratio(seen.slope, move.decrement, 0.0) * seen.slope
    matters = (-seen.slope > noise * vectors.ratio(seen.s_norm, seen.x_norm, 1.0)) | (
        stiff < _FAR * seen.sy
    )
    usable = ~overshot & matters & (seen.sy > 0) & (seen.lam > 0) & (seen.lam < jnp.inf)
    scale = lax.rsqrt(jnp.where(usable, seen.sy, 1))

    def change(old: Array, new: Array) -> Array:
        return jnp.where(usable, scale * (new - old), 0)

    s = jax.tree.map(change, *(end.wide_x for end in ends))
    y = jax.tree.map(change, *(end.grad for end in ends))
    if on_face and not isinstance(metric, Dense):  # then M is for the free entries alone
        y = jax.tree.map(lambda s, y: jnp.where(s == 0, 0, y), s, y)
    pair = Secant(
        s=s,
        y=y,
        usable=usable,
        stiffness=scale * stiff * scale,
        unscaled=trust.step != 1,
        forget=~(move.decrement >= 0),
    )

    moved = jnp.where(seen.s_norm > 0, jnp.fmin(seen.s_norm, move.norm), move.norm)
    # While M's size is a guess, so was the move, and its length says little about the next.
    growth = jnp.where(usable & pair.unscaled, 4e3, 4)
    longer = jnp.maximum(seen.s_norm, move.norm) * growth.astype(moved.dtype)
    return metric.learn(pair), Trust(
        # Where f shows no curvature there is no pair to learn from, so lengthen the step.
        step=jnp.where(
            usable, 1, jnp.where(accepted & matters, bounded(4 * trust.step), trust.step)
        ),
        radius=jnp.where(accepted, longer, moved * jnp.where(overshot, trust.shrink, 0.5)),
        shrink=jnp.where(overshot, jnp.maximum(trust.shrink / 5, 1e-6), 0.2),
    )
