"""Control flow that behaves well under JAX's transformations."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def known(*values: object) -> bool:
    """Whether the values can be inspected now, as traced ones cannot."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def only_if[T](condition: Array, change: Callable[[T], T], value: T) -> T:
    """`lax.cond` that, under `vmap`, costs nothing when no lane takes the branch."""

    def once(carry: tuple[Array, T]) -> tuple[Array, T]:
        # The barrier keeps XLA from lifting the work out of the loop, where it would always run.
        pending, value = lax.optimization_barrier(carry)
        return ~pending, change(value)

    return lax.while_loop(lambda carry: carry[0], once, (condition, value))[1]


def follow[T](tree: T, inputs: Any) -> T:
    """The same tree, with every leaf formally dependent on every input.

    Under `shard_map`, or `vmap` over a sharded batch, a loop's carry must vary from the start as
    it will later. The compiler removes these selects.
    """
    traced = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.core.Tracer)]
    anything = functools.reduce(operator.or_, (jnp.any(leaf == leaf) for leaf in traced), False)
    return jax.tree.map(lambda leaf: jnp.where(anything, leaf, leaf), tree)


def after[T](earlier: T, tree: T) -> T:
    """The same finite tree, made only once `earlier` has been.

    XLA orders kernels by their inputs alone. It copies a buffer that one overwrites and another
    reads, which doubles the time of a large update.
    """
    return jax.tree.map(lambda e, v: jnp.where(jnp.isnan(e), jnp.nan_to_num(v), v), earlier, tree)


def detach[T](tree: T, where: Array | None = None) -> T:
    """The tree without its derivative, everywhere or only if a condition holds."""

    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        stopped = lax.stop_gradient(leaf)
        return stopped if where is None else jnp.where(where, stopped, leaf)

    return jax.tree.map(cut, tree)


def is_eager(*values: object) -> bool:
    """Whether the values are known, and no `jax.jit` is recording what is done with them."""
    return known(values, lax.neg(0))
