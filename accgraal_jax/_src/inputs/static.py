"""Pytrees that mix arrays with other values, split for `jax.jit`."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np


def is_traceable(leaf: Any) -> bool:
    """Python integers are not, because they so often give shapes."""
    kinds = jax.Array, np.ndarray, np.number, float, complex, jax.ShapeDtypeStruct
    return isinstance(leaf, kinds)


def arrays_of(tree: Any) -> list[Any]:
    return list(filter(is_traceable, jax.tree.leaves(tree)))


def partition(tree: Any) -> tuple[list[Any], Hashable]:
    """Split a pytree into its arrays and a hashable remainder, which `combine` rejoins."""
    leaves, structure = jax.tree.flatten(tree)
    rest = tuple(None if is_traceable(leaf) else Static(leaf) for leaf in leaves)
    return list(filter(is_traceable, leaves)), (structure, rest)


def combine(arrays: list[Any], remainder: Any) -> Any:
    (structure, rest), supply = remainder, iter(arrays)
    return structure.unflatten([next(supply) if s is None else s.value for s in rest])


@jax.tree_util.register_static
class Static:
    """A compile-time value. One that cannot be hashed equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash, self._key = hash(value), (type(value), value)
        except TypeError:
            self._hash, self._key = id(value), (type(value), id(value))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key
