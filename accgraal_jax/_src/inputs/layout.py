"""The map between the user's pytree and the real vector that the method works on."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax._src import vectors
from accgraal_jax._src.inputs.static import is_traceable
from accgraal_jax._src.vectors import Vector

_RAVEL_LIMIT = 2**14  # below this, one vector means fewer kernels; above, copies cost more


class Layout:
    """The unknowns are the floating-point leaves of `tree`; its other leaves stay fixed.

    The working vector is a list of leaves that keep their shapes and shardings, joined into one
    if they are small. With `as_tree` it is the tree itself, whose leaves must all be unknowns.
    """

    def __init__(self, tree: Any, name: str, as_tree: bool = False) -> None:
        paths = jax.tree.leaves_with_path(tree)
        self._structure: Any = jax.tree.structure(tree)
        self._leaves = [leaf for _, leaf in paths]
        self._unknown = [i for i, leaf in enumerate(self._leaves) if _is_unknown(leaf)]
        if not any(np.size(self._leaves[i]) for i in self._unknown):
            raise ValueError(f"{name} has no unknowns: it needs a nonempty floating-point leaf.")
        self.names = [name + jax.tree_util.keystr(paths[i][0]) for i in self._unknown]
        self.shapes = [np.shape(self._leaves[i]) for i in self._unknown]
        given = [self._leaves[i] for i in self._unknown]
        self._dtypes = [jnp.result_type(leaf) for leaf in given]
        # A Python scalar takes the precision of the arrays beside it.
        firm = [d for d, leaf in zip(self._dtypes, given) if not jax.typeof(leaf).weak_type]
        self.dtype = vectors.real_dtype([np.empty(0, d) for d in firm or self._dtypes])
        self._complex = [jnp.issubdtype(d, jnp.complexfloating) for d in self._dtypes]
        self.narrow = any(jnp.finfo(d).dtype.itemsize < self.dtype.itemsize for d in firm)
        self._parts = [(2, *s) if c else s for s, c in zip(self.shapes, self._complex)]
        self.size = sum(map(math.prod, self._parts))
        self.is_one_array = jax.tree_util.treedef_is_leaf(self._structure)
        self._as_tree = as_tree
        self._ravel = not as_tree and self.size <= _RAVEL_LIMIT and len(given) > 1

    def require_real(self, feature: str) -> None:
        if any(self._complex):
            name = self.names[self._complex.index(True)]
            raise TypeError(f"{name} is complex, and {feature} need real parameters.")

    def widened(self) -> Any:
        """The tree as `unpack` gives it, with abstract unknowns."""
        leaves = list(self._leaves)
        for i, is_complex in zip(self._unknown, self._complex):
            dtype = np.result_type(self.dtype, np.complex64) if is_complex else self.dtype
            leaves[i] = _astype.eval_shape(leaves[i], dtype)
        return self._structure.unflatten(leaves)

    def join(self, parts: list[Array]) -> Vector:
        if self._as_tree:
            return self._structure.unflatten(parts)
        return [jnp.concatenate([part.ravel() for part in parts])] if self._ravel else parts

    def split(self, vector: Vector) -> list[Array]:
        if not self._ravel:
            return jax.tree.leaves(vector)
        pieces = jnp.split(vector[0], np.cumsum([math.prod(s) for s in self._parts])[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, self._parts)]

    def pack(self, tree: Any) -> Vector:
        leaves = self._structure.flatten_up_to(tree)
        parts = [jnp.asarray(leaves[i]) for i in self._unknown]
        parts = [jnp.stack([p.real, p.imag]) if c else p for p, c in zip(parts, self._complex)]
        return self.join([part.astype(self.dtype) for part in parts])

    def unpack(self, vector: Vector, *, cast: bool = False, gradient: bool = False) -> Any:
        """The user's tree, with `cast` in its own dtypes.

        A `gradient` follows `jax.grad` for complex leaves, and has None for fixed ones.
        """
        leaves = [None if gradient else leaf for leaf in self._leaves]
        parts = zip(self._unknown, self.split(vector), self._complex, self._dtypes)
        for i, part, is_complex, dtype in parts:
            if is_complex:
                part = jax.lax.complex(part[0], -part[1] if gradient else part[1])
            leaves[i] = part.astype(dtype) if cast and self.narrow else part
        return self._structure.unflatten(leaves)

    def spread(self, prefix: Any, default: float, name: str) -> list[Any]:
        """One entry of a pytree prefix for each unknown leaf, with `default` for None."""
        indices = self._structure.unflatten(range(len(self._leaves)))
        entries = {}

        def assign(entry: Any, subtree: Any) -> None:
            entries.update(
                dict.fromkeys(jax.tree.leaves(subtree), default if entry is None else entry)
            )

        if isinstance(prefix, list | tuple) and self.is_one_array:  # such as [0, None, 1]
            prefix = jnp.asarray([default if entry is None else entry for entry in prefix])
        try:
            jax.tree.map(assign, prefix, indices, is_leaf=lambda node: node is None)
        except ValueError as error:
            raise ValueError(f"{name} must be a pytree prefix of the parameters: {error}") from None
        spread = [entries[i] for i in self._unknown]
        for leaf_name, entry, shape in zip(self.names, spread, self.shapes):
            own = np.shape(entry)
            if len(own) > len(shape) or any(
                a not in (1, b) for a, b in zip(own[::-1], shape[::-1])
            ):
                raise ValueError(
                    f"{name} has shape {own}, which does not fit {leaf_name} of shape {shape}."
                )
        return spread

    def pack_prefix(self, prefix: Any, default: float, name: str) -> Vector:
        entries = zip(self.spread(prefix, default, name), self.shapes)
        return self.join([jnp.broadcast_to(jnp.asarray(e, self.dtype), s) for e, s in entries])


@functools.partial(jax.jit, static_argnums=1)
def _astype(leaf: Array, dtype: Any) -> Array:
    return leaf.astype(dtype)


def _is_unknown(leaf: Any) -> bool:
    return is_traceable(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
