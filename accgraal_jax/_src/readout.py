"""What a user's own loop can read from an optax state that holds ours."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.method import epoch as recursion
from accgraal_jax._src.method.paper import PaperState
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.states import TransformState
from accgraal_jax._src.termination.constants import STEPS_PER_LENGTH
from accgraal_jax._src.vectors import Vector

State = TransformState | PaperState


class Info(NamedTuple):
    """The progress of `accgraal`. Before the first update, `grad_norm` and `error` are infinite.

    Attributes:
        step_size: η, or with a metric the largest t in the next quasi-Newton step x̄ - t·Mḡ.
        grad_norm: The 2-norm of the gradient at x̄, or with a prox of the gradient mapping.
        num_steps: The evaluations taken in.
        error: An estimate of ‖x̄ - x*‖₁ / ‖x̄‖₁, from the length and the number of the steps. It does
            not depend on the loss's scale. Unlike that of `minimize`, it is not checked.
    """

    step_size: Array
    grad_norm: Array
    num_steps: Array
    error: Array


def best_params(state: Any) -> Vector:
    """x̄, the answer, from the state of `accgraal` or of any optax wrapper around it.

    Args:
        state: Any pytree that holds the state.

    Returns:
        A pytree like the parameters. Under `optax.partition` or `optax.masked`, leaves that no
        `accgraal` handles are `optax.MaskedNode`s.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> opt, w = ag.accgraal(), jnp.ones(2)
        >>> _, state = opt.update(2 * w, opt.init(w), w)
        >>> print(ag.best_params(state))
        [1. 1.]
    """

    def merge(*leaves: Any) -> Any:
        found = [leaf for leaf in leaves if not is_masked(leaf)]
        if len(found) > 1:
            raise ValueError("Several accgraal states hold the same leaf. Pass just one of them.")
        return (found or leaves)[0]

    answers = [_best(ours).x for ours in _find(state, "best_params")]
    return jax.tree.map(merge, *answers, is_leaf=is_masked)


def info(state: Any) -> Info:
    """What a loop needs to log and to stop, from the state of `accgraal` or a wrapper around it.

    Args:
        state: Any pytree that holds the state. Of several, it reports the least step size, the
            norm of all the gradients, and the largest count and error.

    Returns:
        An `Info`.

    Examples:
        >>> import jax, jax.numpy as jnp, accgraal_jax as ag
        >>> opt, w = ag.accgraal(), jnp.zeros(2)
        >>> state = opt.init(w)
        >>> while ag.info(state).error > 1e-4:
        ...     updates, state = opt.update(2 * (w - 3), state, w)
        ...     w += updates
        >>> print(*(f"{x:.2f}" for x in ag.best_params(state)))
        3.00 3.00
    """
    parts = [_info(ours) for ours in _find(state, "info") if vectors.size(_best(ours).x)]
    if not parts:
        raise ValueError("info needs an accgraal state that has some parameters.")
    sizes, norms, counts, errors = map(jnp.stack, zip(*parts))
    return Info(
        jnp.min(sizes), functools.reduce(jnp.hypot, norms), jnp.max(counts), jnp.max(errors)
    )


def _info(state: State) -> Info:
    best, G = _best(state), _best(state).grad
    if isinstance(state, PaperState):
        eta, tau = state.eta, state.alpha * state.eta
    else:
        eta, tau = state.method.epoch.eta, recursion.coefficients(state.method.epoch, 0.0)[2]
        G = G if state.xi is None else vectors.add_scaled(G, 1.0, state.xi)
    # A step leaves more of the error the worse the conditioning, which the run's length shows.
    lengths = 1 + state.count.astype(eta.dtype) / STEPS_PER_LENGTH
    distance = lengths**2 * tau * vectors.norm1(G)
    if isinstance(state, TransformState) and state.method.metric is not None:
        method, move = state.method, state.move
        whole = jnp.maximum(move.norm, vectors.ratio(move.decrement, method.residual, 0.0))
        # Under a coupled prox there are no quasi-Newton moves.
        distance = jnp.where(whole > 0, lengths * whole, distance)
        eta = jnp.where(method.safeguard.accelerated, eta, method.trust.step)
    error = jnp.where(distance == 0, 0, vectors.ratio(distance, vectors.norm1(best.wide_x)))
    grad_norm, error = jnp.where(state.count > 0, jnp.stack([vectors.norm(G), error]), jnp.inf)
    return Info(eta, grad_norm, state.count, error)


def _find(tree: Any, caller: str) -> list[State]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, State))
    states = [node for node in nodes if isinstance(node, State)]
    if not states:
        raise ValueError(f"{caller} needs an optimizer state that holds an accgraal state.")
    return states


def _best(state: State) -> Point:
    return state.method.best if isinstance(state, TransformState) else state.bar


def is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)
