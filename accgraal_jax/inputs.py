"""Input as users hand it over, made fit for `jax.jit`."""

import contextlib
import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_arrays(tree: Any, name: str) -> Any:
    """Replace lists of numbers, pandas objects and the like by arrays."""

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        try:
            if _is_list_of_numbers(leaf):
                traced = any(isinstance(n, jax.Array) for n in jax.tree.leaves(leaf))
                return jnp.asarray(leaf) if traced else np.asarray(leaf)
            if hasattr(leaf, "__array__") and not isinstance(leaf, str):
                array = np.asarray(leaf)
                if array.dtype.kind in "USMm":
                    raise ValueError(f"its dtype is {array.dtype}")
                return array.astype(float) if array.dtype == object else array
        except (TypeError, ValueError) as error:
            where = name + jax.tree_util.keystr(path)
            raise TypeError(f"{where} is not an array of numbers: {error}") from error
        if hasattr(leaf, "tocoo"):
            raise TypeError(
                f"{name + jax.tree_util.keystr(path)} is a SciPy sparse matrix. Convert it "
                "with jax.experimental.sparse.BCOO.from_scipy_sparse."
            )
        return leaf

    return jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)


def as_start(x0: Any) -> Any:
    """As `as_arrays`, with integers as floats, except inside modules, where they are settings."""

    def convert(node: Any) -> Any:
        if not (is_traceable(node) or isinstance(node, int)):
            return node
        dtype = node.dtype if hasattr(node, "dtype") else np.dtype(type(node))
        if not jnp.issubdtype(dtype, jnp.integer):
            return node
        return node.astype(float) if hasattr(node, "astype") else float(node)

    def is_leaf(node: Any) -> bool:
        return not isinstance(node, dict | list | tuple)

    return jax.tree.map(convert, as_arrays(x0, "x0"), is_leaf=is_leaf)


def _is_list_of_numbers(node: Any) -> bool:
    def is_number(item: Any) -> bool:
        if isinstance(item, jax.core.Tracer):  # what an outer jit makes of a Python number
            return item.ndim == 0 and jax.typeof(item).weak_type
        return isinstance(item, numbers.Number) or _is_list_of_numbers(item)

    return isinstance(node, list) and len(node) > 0 and all(map(is_number, node))


def is_traceable(leaf: Any) -> bool:
    """Python integers are not, because they so often give shapes."""
    return isinstance(leaf, jax.Array | np.ndarray | np.number | float | complex)


def partition(tree: Any) -> tuple[list[Any], Hashable]:
    """Split a pytree into its arrays and a hashable remainder, which `combine` rejoins."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if is_traceable(leaf) else None for leaf in leaves]
    rest = tuple(None if is_traceable(leaf) else Static(leaf) for leaf in leaves)
    return arrays, (structure, rest)


def combine(arrays: list[Any], remainder: Any) -> Any:
    structure, rest = remainder
    return structure.unflatten([a if s is None else s.value for a, s in zip(arrays, rest)])


class Static:
    """A compile-time value. A function also counts the floats and arrays that it can see.

    `jax.jit` bakes those in, so without this a loop that rebinds a closed-over penalty would
    solve its first problem again and again.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._seen = _visible_data(value)  # held, so that their ids stay unique
        identity = value if _is_hashable(value) else id(value)
        self._key = (type(value), identity, *(v if type(v) is float else id(v) for v in self._seen))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _visible_data(function: Any, depth: int = 3) -> list[Any]:
    if not hasattr(function, "__code__") or depth == 0:
        return []
    names = function.__code__.co_names
    visible = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not bound yet
            visible.append(cell.cell_contents)
    helpers = [v for v in visible if getattr(v, "__globals__", None) is function.__globals__]
    nested = [data for helper in helpers for data in _visible_data(helper, depth - 1)]
    return [v for v in visible if is_traceable(v)] + helpers + nested
