"""Accelerated GRAAL as an optax gradient transformation."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from accgraal_jax._src import metric as metrics
from accgraal_jax._src import precision, vectors
from accgraal_jax._src.control import after, known
from accgraal_jax._src.inputs import binding, options
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method import segment
from accgraal_jax._src.method.constants import paper_constants, require_positive
from accgraal_jax._src.method.epoch import GAMMA
from accgraal_jax._src.method.one_call import OneCall
from accgraal_jax._src.method.paper import Paper, PaperState
from accgraal_jax._src.method.penalty import Penalty, ridge
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.readout import is_masked
from accgraal_jax._src.states import TransformState
from accgraal_jax._src.vectors import Scalar, Vector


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

    With no metric, every step of `"one_call"` is, for F = f + h and a = (1+γ)η,

        x̃ = prox(x̄ + α(x - x̄) - αη·ḡ)      with α = a/(H + a)
        x ← x - wG,  H ← H + w              with G ∈ ∂F(x̃), and w ≤ a chosen after G is seen

    and x̃ replaces x̄ if F is no higher there. With a metric, most steps are quasi-Newton steps.

    Args:
        variant: `"one_call"`, or `"paper"` for Algorithm 1 of Borodich and Kovalev (2026).
        initial_step: η₀. By default the first move has length 0.1·max(1, ‖x₀‖₁).
        gamma: The step size grows by at most 1 + γ a step. Default 0.7, or 0.1 for `"paper"`.
        theta: θ, for `"paper"` only. Default 3.
        nu: ν, for `"paper"` only. Default: the largest that the proof allows.
        restart: Whether `"one_call"` restarts when the loss rises.
        metric: None, `"diagonal"`, `"dense"`, `"limited_memory"` or `"auto"`.
        memory: The pairs that the limited-memory metric keeps. Default 10.
        bounds: `(lower, upper)`, as for `minimize`.
        prox: A penalty or projection, as for `minimize`. Leave it out of your loss.

    Returns:
        An `optax.GradientTransformationExtraArgs`, whose updates include the sign and step size.

    References:
        Borodich and Kovalev, "Nesterov Finds GRAAL: Optimal and Adaptive Gradient Method for
        Convex Optimization", ICLR 2026, arXiv 2507.09823. The one-call form is ours.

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
    require_positive(initial_step=initial_step, gamma=gamma)
    if variant == "paper":
        return _paper(Paper(paper_constants(theta, gamma, nu), initial_step))
    if theta is not None or nu is not None:
        raise ValueError("theta and nu belong to variant='paper'; 'one_call' has only gamma.")
    if metric is not None and not restart:
        raise ValueError("Quasi-Newton steps end an epoch, so a metric needs restart=True.")
    limits, prox = binding.normalise(bounds, prox)

    def method_for(params: Vector, value_eps: float | None = None) -> OneCall:
        penalty = None
        if (limits is not None or prox is not None) and vectors.size(params):
            layout = Layout(segment.wide_zeros(params), "params", as_tree=True)
            binding.check_bounds(bounds, limits, layout)
            penalty = binding.bind(limits, prox, layout)
        return OneCall(penalty, value_eps, GAMMA if gamma is None else gamma, restart)

    def init(params: Vector) -> TransformState:
        params = _as_leaves(params)
        penalty, wide = method_for(params).penalty, segment.wide_zeros(params)
        if metric is not None and vectors.size(params):
            Layout(wide, "params").require_real("metrics")
        name, faces = options.metric_for(metric, penalty), limits is not None or prox is not None
        return TransformState.blank(params, metrics.create(name, wide, memory, faces=faces), faces)

    def update(
        grads: Vector, state: TransformState, params: Vector = None, *, value: Any = None, **_: Any
    ) -> tuple[Vector, TransformState]:
        point, value_eps = _evaluation(grads, state.method.best, params, value)
        if not vectors.size(point.x):
            return grads, state
        method = method_for(point.x, value_eps)
        with precision.highest():
            query, state = _iterate(method, state, point, initial_step)
        return _move(point, query, method.penalty), state

    return optax.GradientTransformationExtraArgs(init, update)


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
        if any(map(is_masked, jax.tree.leaves(params, is_leaf=is_masked))):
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

        point, value_eps = _evaluation(grads, state.bar, params, value)
        state = method.absorb(state, point, jnp.isfinite(point.value), evaluate, value_eps)
        return _move(point, state.x_tilde), state

    return optax.GradientTransformationExtraArgs(init, update)


def _iterate(
    method: OneCall, state: TransformState, point: Point, initial_step: Scalar | None
) -> tuple[Vector, TransformState]:
    """Take in the evaluation at the last query, and name the next."""
    penalty, old, started = method.penalty, state.method, state.count > 0
    if penalty is not None and penalty.l2 is not None:
        value, grad = jax.value_and_grad(lambda x: ridge(penalty, x))(point.wide_x)
        point = point.replace(
            value=point.value + value, grad=vectors.add_scaled(point.grad, 1.0, grad)
        )
    alternates = method.takes_quasi_newton_steps(old.metric)

    # A state that was migrated has no room for ξ, and pays a second prox for it.
    xi = method.accelerated_query(old)[1] if state.xi is None and penalty else state.xi
    if penalty is not None:
        xi = vectors.where(started, xi, vectors.sub(method.subgradient(point), point.grad))
    new, (seen, _, _) = method.accelerated_step(old, point, xi)
    if alternates:
        other = method.quasi_newton_step(old, point, state.move)[0]
        new = vectors.where(old.safeguard.accelerated, new, other)
    # An infeasible start cannot serve as x̄, so the first update only projects it.
    nearest, feasible = _nearest_feasible(point, penalty, started)
    usable = feasible & jnp.isfinite(point.value + seen.residual) & ~state.returns_to_best
    first = method.start(point, old.metric, seen.residual, seen.x_norm, initial_step)
    new = vectors.where(started, new, vectors.where(usable, first, old))
    new = new.replace(best=new.best.replace(x=after(new.epoch.x, new.best.x)))  # which read x̄
    nearest = vectors.where(state.returns_to_best, new.best.wide_x, nearest)

    query, xi = method.accelerated_query(new)
    move = state.move
    if alternates:
        other_query, move = method.quasi_newton_query(new)
        query = vectors.where(new.safeguard.accelerated, query, other_query)
    count = jnp.where(started | usable, jnp.minimum(state.count, 2**30) + 1, 0)
    state = state.replace(
        count=count,
        returns_to_best=jnp.zeros_like(started),
        method=new,
        xi=None if state.xi is None else xi,
        move=move,
    )
    return vectors.where(count > 0, query, nearest), state


def _nearest_feasible(point: Point, penalty: Penalty | None, known_to_be: Array) -> tuple[Any, Any]:
    """That point, and whether it is the given one to rounding."""
    x = point.wide_x
    if penalty is None:
        return x, True
    if known(known_to_be):  # `lax.cond` would compile at each eager update
        nearest = x if known_to_be else penalty.project(x)
    else:
        nearest = lax.cond(known_to_be, lambda x: x, penalty.project, x)
    rounding = 8 * max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(point.x))
    return nearest, vectors.norm1(vectors.sub(nearest, x)) <= rounding * vectors.norm1(x)


def _evaluation(
    grads: Vector, like: Point, params: Vector, value: Any
) -> tuple[Point, float | None]:
    """The point in the state's dtypes, and its value's precision if it has one."""
    if params is None:
        raise ValueError("accgraal needs the parameters: call update(grads, state, params).")
    if value is not None and jnp.shape(value) != ():
        raise ValueError(f"value must be the scalar loss, got shape {jnp.shape(value)}.")
    x, grad = jax.tree.map(jnp.asarray, (params, grads))
    point = Point(
        x=vectors.cast_like(x, like.x),
        value=jnp.asarray(0.0 if value is None else value).astype(like.value.dtype),
        grad=vectors.cast_like(grad, like.grad),
    )
    return point, None if value is None else float(jnp.finfo(jnp.result_type(value, 1.0)).eps)


def _move(point: Point, query: Vector, penalty: Penalty | None = None) -> Vector:
    """The update, measured from the incoming parameters, which others may have moved."""
    move = vectors.cast_like(vectors.sub(query, point.wide_x), point.x)
    if penalty is None:
        return move

    def shorten(move: Array, landing: Array, allowed: Array) -> Array:
        """Rounding in params + move must not carry an entry past its bound."""
        shorter = move * (1 - 2 * float(jnp.finfo(move.dtype).eps))
        return jnp.where(landing == allowed, move, shorter)

    landing = vectors.cast_like(optax.apply_updates(point.x, move), query)
    return jax.tree.map(shorten, move, landing, penalty.confine(landing))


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
