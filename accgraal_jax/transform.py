"""Accelerated GRAAL as an optax gradient transformation."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from accgraal_jax import binding, metrics, options, vectors
from accgraal_jax.layout import Layout
from accgraal_jax.method import segment
from accgraal_jax.method.constants import one_call_constants, paper_constants, require_positive
from accgraal_jax.method.one_call import OneCall, OneCallState
from accgraal_jax.method.paper import Paper, PaperState
from accgraal_jax.method.penalty import Penalty, ridge
from accgraal_jax.method.segment import Point
from accgraal_jax.vectors import Scalar, Vector

State = OneCallState | PaperState


def accgraal(
    *,
    variant: str = "one_call",
    initial_step: Scalar | None = None,
    gamma: Scalar | None = None,
    theta: Scalar | None = None,
    nu: Scalar | None = None,
    restart: bool = True,
    metric: str | None = None,
    memory: int | None = None,
    bounds: Any = None,
    prox: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Accelerated GRAAL: a whole optimizer for full-batch convex losses, with no learning rate.

    The parameters that you hold are the query point x̃. The answer x̄ is `best_params(state)`.
    `update(grads, state, params)` also takes `value=`, the loss at `params`, which the proofs
    need. The paper's variant needs `value_fn=` too, and passes it the extras that it names.

    Args:
        variant: `"one_call"`, or `"paper"` for Algorithm 1 of Borodich and Kovalev (2026).
        initial_step: η₀. By default the first move has length 0.1·max(1, ‖x₀‖₁).
        gamma: The step size grows by at most 1 + γ a step. Default 0.3, or 0.1 for `"paper"`.
        theta: θ, for `"paper"` only. Default 3.
        nu: ν, for `"paper"` only. Default: the largest that the proof allows.
        restart: Whether `"one_call"` restarts when the loss rises.
        metric: None, `"diagonal"`, `"dense"`, `"limited_memory"` or `"auto"`.
        memory: The pairs that the limited-memory metric keeps. Default 10.
        bounds: `(lower, upper)`, as for `minimize`.
        prox: A penalty or projection, as for `minimize`. Leave it out of your loss.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, accgraal_jax as ag
        >>> opt, params = ag.accgraal(), jnp.zeros(2)
        >>> state = opt.init(params)
        >>> for _ in range(30):
        ...     grads = jax.grad(lambda x: jnp.sum((x - 3) ** 2))(params)
        ...     updates, state = opt.update(grads, state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(*(f"{x:.3f}" for x in ag.best_params(state)))
        3.000 3.000
    """
    options.check(variant, metric, memory, bounds is not None or prox is not None)
    require_positive(initial_step=initial_step)
    if variant == "paper":
        return _paper(Paper(paper_constants(theta, gamma, nu), initial_step))
    if theta is not None or nu is not None:
        raise ValueError(
            "theta and nu belong to variant='paper'; 'one_call' derives them from gamma."
        )
    if metric is not None and not restart:
        raise ValueError("A metric is learned at restarts, so it needs restart=True.")
    constants = one_call_constants(gamma)
    bounds, prox = binding.normalise(bounds, prox)

    def method_for(params: Vector) -> OneCall:
        penalty = None
        if (bounds is not None or prox is not None) and vectors.size(params):
            layout = Layout(segment.wide_zeros(params), "params", as_tree=True)
            binding.check_order(bounds, layout)
            penalty = binding.bind(bounds, prox, layout)
        return OneCall(constants, penalty, initial_step, restart)

    def init(params: Vector) -> OneCallState:
        params = _as_leaves(params)
        method, wide = method_for(params), segment.wide_zeros(params)
        if metric is not None and vectors.size(params):
            Layout(wide, "params").require_real("metrics")
        name, faces = options.metric_for(metric, method.penalty), method.penalty is not None
        return method.init(params, metrics.create(name, wide, memory, faces=faces))

    def update(
        grads: Vector, state: OneCallState, params: Vector = None, *, value: Any = None, **_: Any
    ) -> tuple[Vector, OneCallState]:
        point, finite, value_eps = _evaluation(grads, state.best, params, value)
        if not vectors.size(point.x):
            return grads, state
        method = method_for(point.x)
        if method.penalty is not None:
            return _penalised_update(method, method.penalty, state, point, finite, value_eps)
        query, state = method.propose(method.absorb(state, point, finite, value_eps)[0])
        return _move(point, query), state

    return optax.GradientTransformationExtraArgs(init, update)


def best_params(state: Any) -> Vector:
    """x̄, the answer, from the state of `accgraal` or of any optax wrapper around it.

    Under `optax.partition` or `optax.masked`, leaves that no `accgraal` handles are
    `optax.MaskedNode`s.
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, State)

    def merge(*leaves: Any) -> Any:
        found = [leaf for leaf in leaves if not _is_masked(leaf)]
        if len(found) > 1:
            raise ValueError("Several accgraal states hold the same leaf. Pass just one of them.")
        return (found or leaves)[0]

    states = list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
    if not states:
        raise ValueError("best_params needs an optimizer state that holds an accgraal state.")
    answers = [(s.best if isinstance(s, OneCallState) else s.bar).x for s in states]
    return jax.tree.map(merge, *answers, is_leaf=_is_masked)


def _paper(method: Paper) -> optax.GradientTransformationExtraArgs:
    def init(params: Vector) -> PaperState:
        return method.init(_as_leaves(params))

    def update(
        grads: Vector,
        state: PaperState,
        params: Vector = None,
        *,
        value: Any = None,
        value_fn: Callable[..., Array] | None = None,
        **extras: Any,
    ) -> tuple[Vector, PaperState]:
        if value_fn is None:
            raise ValueError(
                "variant='paper' evaluates the loss at x̄ too. Call update(grads, state, params, "
                "value=value, value_fn=loss), or use variant='one_call'."
            )
        if any(map(_is_masked, jax.tree.leaves(params, is_leaf=_is_masked))):
            raise ValueError(
                "variant='paper' cannot call value_fn on the part of the parameters that "
                "optax.masked or optax.partition gives it. Use variant='one_call' there."
            )
        names = list(inspect.signature(value_fn).parameters.values())[1:]
        takes_all = any(name.kind is name.VAR_KEYWORD for name in names)
        named = {k: v for k, v in extras.items() if takes_all or k in [n.name for n in names]}

        def evaluate(x: Vector) -> Point:
            value, grad = jax.value_and_grad(value_fn)(x, **named)
            return _evaluation(optax.tree.conj(grad), state.bar, x, value)[0]

        point, finite, value_eps = _evaluation(grads, state.bar, params, value)
        state = method.absorb(state, point, finite, evaluate, value_eps)
        return _move(point, state.x_tilde), state

    return optax.GradientTransformationExtraArgs(init, update)


def _penalised_update(
    method: OneCall,
    penalty: Penalty,
    state: OneCallState,
    point: Point,
    finite: Array,
    value_eps: float,
) -> tuple[Vector, OneCallState]:
    x = point.wide_x
    if penalty.l2 is not None:
        value, grad = jax.value_and_grad(lambda x: ridge(penalty, x))(x)
        point = point.replace(
            value=point.value + value, grad=vectors.add_scaled(point.grad, 1.0, grad)
        )
    # An infeasible start cannot serve as x̄, so the first update only projects it.
    nearest = penalty.project(x)
    rounding = 8 * max(jnp.finfo(leaf.dtype).eps for leaf in jax.tree.leaves(point.x)).astype(float)
    outside = vectors.length(vectors.sub(nearest, x)) > float(rounding) * vectors.length(x)
    query, new = method.propose(method.absorb(state, point, finite & ~outside, value_eps)[0])
    move = _move(point, vectors.where(new.count > 0, query, nearest))

    # Rounding in params + move must not carry an entry past its bound.
    landing = vectors.cast_like(optax.apply_updates(point.x, move), x)

    def shorten(move: Array, landing: Array, allowed: Array) -> Array:
        return jnp.where(
            landing == allowed, move, move * (1 - 2 * float(jnp.finfo(move.dtype).eps))
        )

    return jax.tree.map(shorten, move, landing, penalty.confine(landing)), new


def _evaluation(
    grads: Vector, like: Point, params: Vector, value: Any
) -> tuple[Point, Array, float]:
    """The point in the state's dtypes, whether its value is usable, and the value's precision."""
    if params is None:
        raise ValueError("accgraal needs the parameters: call update(grads, state, params).")
    if value is not None and jnp.shape(value) != ():
        raise ValueError(f"value must be the scalar loss, got shape {jnp.shape(value)}.")
    x, grad = jax.tree.map(jnp.asarray, (params, grads))
    point = Point(
        x=vectors.cast_like(x, like.x),
        value=jnp.asarray(jnp.nan if value is None else value).astype(like.value.dtype),
        grad=vectors.cast_like(grad, like.grad),
    )
    if value is None:
        return point, jnp.asarray(True), 0.0
    return point, jnp.isfinite(point.value), float(jnp.finfo(jnp.result_type(value, 1.0)).eps)


def _move(point: Point, query: Vector) -> Vector:
    """The update, measured from the incoming parameters, which others may have moved."""
    return vectors.cast_like(vectors.sub(query, point.wide_x), point.x)


def _as_leaves(params: Vector) -> Vector:
    """Floating-point arrays of a firm dtype; zeros where only a shape is given."""

    def check(path: Any, leaf: Any) -> Any:
        dtype = type(leaf) if isinstance(leaf, float | complex) else getattr(leaf, "dtype", int)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is not floating point. Convert it, or leave "
                "it out with optax.masked or your framework's parameter filter."
            )
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros_like(leaf)
        return jnp.asarray(leaf, jnp.result_type(leaf))

    return jax.tree.map_with_path(check, params)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
