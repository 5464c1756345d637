"""Input as users hand it over, made fit for `jax.jit`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.experimental.sparse import BCOO

from accgraal_jax._src.inputs.static import is_traceable


def as_arrays(tree: Any, name: str, saturates: bool = False, lazy: bool = False) -> Any:
    """Replace lists of numbers, pandas objects and the like by arrays in JAX's dtypes.

    With `saturates`, as for bounds, a number beyond the dtype's range is as good as infinite.
    With `lazy`, arrays keep their dtype, so that a memory map is not read. Only in `args` do
    SciPy's sparse matrices stay sparse.
    """

    def convert(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        where = name + jax.tree_util.keystr(path)
        if hasattr(leaf, "tocoo"):
            if name == "args":
                return _as_sparse(leaf, where)
            leaf = leaf.toarray()
        if isinstance(leaf, float) and not saturates:
            _narrow(np.asarray(leaf), where)
        if type(leaf) is float or isinstance(leaf, str | type):
            return leaf
        if not (_is_list_of_numbers(leaf) or hasattr(leaf, "__array__")):
            return leaf
        if any(isinstance(item, jax.Array) for item in jax.tree.leaves(leaf)):
            return jnp.asarray(leaf)
        array = _as_numbers(leaf, where)
        if not saturates:
            return array if lazy else _narrow(array, where)
        with np.errstate(over="ignore"):
            return array.astype(jax.dtypes.canonicalize_dtype(float))

    return jax.tree.map_with_path(convert, tree, is_leaf=_is_list_of_numbers)


def as_one_array(value: Any, name: str) -> Any:
    """As `as_arrays`, with a list or tuple of rows stacked."""
    value = as_arrays(value, name)
    leaves = jax.tree.leaves(value, is_leaf=lambda node: node is None)
    if not all(is_traceable(leaf) or isinstance(leaf, int) for leaf in leaves):
        raise TypeError(f"{name} is not an array of numbers: {value!r}")
    return jnp.asarray(value) if isinstance(value, int | list | tuple) else value


def _as_sparse(matrix: Any, where: str) -> Any:
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    entries.data = _narrow(entries.data * 1.0, where)
    return BCOO.from_scipy_sparse(entries)


def _as_numbers(leaf: Any, where: str) -> np.ndarray:
    if np.ma.is_masked(leaf):
        raise TypeError(
            f"{where} has masked entries, which JAX would read as data. Drop them, or pass the "
            "filled array and its mask."
        )
    try:
        array = np.asarray(leaf)
        if array.dtype.kind in "USMm":
            raise ValueError(f"its dtype is {array.dtype}")
        if array.dtype == object and any(isinstance(item, str | bytes) for item in array.flat):
            raise ValueError("it holds text")
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise TypeError(f"{where} is not an array of numbers: {error}") from error


def _narrow(array: np.ndarray, where: str) -> np.ndarray:
    """The array in the dtype that JAX will use, if that keeps its meaning."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore", under="ignore"):
        narrow = array.astype(dtype)
    if array.dtype.kind in "iu":
        lost: Any = np.any(narrow != array)
    else:
        overflows = np.isinf(narrow).any() and np.any(np.isinf(narrow) & np.isfinite(array))
        lost = overflows or (array.ndim > 0 and not narrow.any() and array.any())
    if lost:
        raise ValueError(
            f"{where} has values beyond the range of {dtype}. Rescale them, or call "
            "jax.config.update('jax_enable_x64', True)."
        )
    return narrow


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
