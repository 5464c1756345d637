"""Turn the user's `bounds`, `prox` and `equality` into a penalty on particular unknowns."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax import prox as specs
from accgraal_jax._src.control import known
from accgraal_jax._src.inputs.conversion import as_arrays, as_one_array
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method.penalty import Penalty, Separable
from accgraal_jax._src.proxes import affine, custom, groups, spectral

Spec = specs.ElasticNet | specs.GroupLasso | specs.Nuclear | specs.PSD | specs.Custom | None


def normalise(bounds: Any, prox: Any) -> tuple[tuple[Any, Any] | None, Spec]:
    """Check what can be checked before the unknowns are known, and make arrays of lists."""
    if callable(prox):
        prox = _as_projection(prox)
    if not isinstance(prox, Spec):
        raise TypeError(f"prox must come from ag.prox or be a projection function, got {prox!r}.")
    prox = as_arrays(prox, "prox")
    if isinstance(prox, specs.ElasticNet | specs.GroupLasso | specs.Nuclear):
        for leaf in jax.tree.leaves(prox if isinstance(prox, specs.ElasticNet) else prox.strength):
            if known(leaf) and not np.all(np.asarray(leaf) >= 0):
                raise ValueError(f"Penalty strengths must be zero or more, got {leaf}.")
    if bounds is None:
        return None, prox
    if not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError(
            "bounds must be a pair (lower, upper), with None for an open side. For SciPy's list "
            "of pairs, write bounds=tuple(map(list, zip(*pairs)))."
        )
    if not isinstance(prox, specs.ElasticNet | None):
        raise ValueError("bounds combine only with ag.prox.l1 and ag.prox.elastic_net.")
    return as_arrays(tuple(bounds), "bounds", saturates=True), prox


def normalise_equality(equality: Any, prox: Spec) -> tuple[Any, Any] | None:
    if equality is None:
        return None
    if not (isinstance(equality, tuple | list) and len(equality) == 2):
        raise ValueError("equality must be a pair (A, b), for A @ ravel(x) = b.")
    if not isinstance(prox, specs.ElasticNet | None):
        raise ValueError("equality combines only with bounds, ag.prox.l1 and ag.prox.elastic_net.")
    return tuple(map(as_one_array, equality, ("equality's A", "equality's b")))


def _as_projection(function: Callable[..., Any]) -> specs.Custom:
    parameters = inspect.signature(function).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    if len(required) != 1:
        raise TypeError(
            "A bare function passed as prox must be a projection of one argument. Use "
            "ag.prox.projection(function, *args) to give it more, or "
            "ag.prox.custom(prox, penalty) for a proximal map prox(v, step)."
        )
    if isinstance(function, functools.partial) and not function.args:
        return specs.projection(function.func, **function.keywords)  # so that they are traced
    return specs.projection(function)


def check_bounds(given: Any, bounds: tuple[Any, Any] | None, layout: Layout) -> None:
    """Refuse bounds that were `given` in SciPy's form, and crossed ones if they are known."""
    if bounds is None:
        return
    if layout.size == 2 and all(isinstance(p, list | tuple) and len(p) == 2 for p in given):
        (a, b), (c, d) = given
        if isinstance(given, list) or (layout.is_one_array and tuple in map(type, given)):
            raise ValueError(
                f"bounds={given} could mean two things. For (lower, upper), write "
                f"bounds=({[a, b]}, {[c, d]}). For SciPy's (low, high) of each unknown, write "
                f"bounds=({[a, c]}, {[b, d]})."
            )
    if not known(bounds):
        return
    lower, upper = (
        layout.spread(bounds[0], -np.inf, "bounds"),
        layout.spread(bounds[1], np.inf, "bounds"),
    )
    for name, low, high in zip(layout.names, lower, upper):
        if not np.all(np.asarray(low) <= np.asarray(high)):
            raise ValueError(f"A lower bound of {name} is above its upper bound, or is NaN.")


def bind(
    bounds: tuple[Any, Any] | None,
    prox: Spec,
    layout: Layout,
    equality: tuple[Any, Any] | None = None,
) -> Penalty | None:
    if bounds is None and prox is None and equality is None:
        return None
    layout.require_real("bounds, prox and equality")
    if isinstance(prox, specs.GroupLasso):
        return groups.group_lasso(prox, layout)
    if isinstance(prox, specs.Nuclear):
        return spectral.nuclear(prox, layout)
    if isinstance(prox, specs.PSD):
        return spectral.psd(layout)
    if isinstance(prox, specs.Custom):
        return custom.custom(prox, layout)
    lower, upper = bounds or (None, None)
    separable = Separable(
        l1=layout.pack_prefix(prox and prox.l1, 0.0, "prox"),
        l2=None if prox is None or prox.l2 is None else layout.pack_prefix(prox.l2, 0.0, "prox"),
        lower=layout.pack_prefix(lower, -np.inf, "bounds"),
        upper=layout.pack_prefix(upper, np.inf, "bounds"),
    )
    if equality is None:
        return separable
    return affine.constrained(separable, *_rows(*equality, layout))


def _rows(A: Any, b: Any, layout: Layout) -> tuple[Array, Array]:
    shape = (1, *np.shape(A)) if np.ndim(A) == 1 else np.shape(A)
    if shape[1:] != (layout.size,) or np.shape(b) not in ((), shape[:1]):
        raise ValueError(
            f"equality=(A, b) needs a column of A for each of the {layout.size} unknowns, and an "
            f"entry of b for each row. Got shapes {np.shape(A)} and {np.shape(b)}."
        )
    if not 1 <= shape[0] <= affine.MOST_ROWS:
        raise ValueError(f"equality takes 1 to {affine.MOST_ROWS:,} rows, got {shape[0]:,}.")
    A, b = (jnp.asarray(part).astype(layout.dtype) for part in (A, b))
    return A.reshape(shape), jnp.broadcast_to(b, shape[:1])
