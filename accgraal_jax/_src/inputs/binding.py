"""Turn the user's `bounds` and `prox` into a penalty on particular unknowns."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax import prox as specs
from accgraal_jax._src import vectors
from accgraal_jax._src.control import known
from accgraal_jax._src.inputs.conversion import as_arrays
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method.penalty import Coupled, Penalty, Separable
from accgraal_jax._src.vectors import Vector

Spec = specs.ElasticNet | specs.GroupLasso | specs.Custom | None


def normalise(bounds: Any, prox: Any) -> tuple[tuple[Any, Any] | None, Spec]:
    """Check what can be checked before the unknowns are known, and make arrays of lists."""
    if callable(prox):
        prox = _as_projection(prox)
    if not isinstance(prox, Spec):
        raise TypeError(f"prox must come from ag.prox or be a projection function, got {prox!r}.")
    prox = as_arrays(prox, "prox")
    if isinstance(prox, specs.ElasticNet | specs.GroupLasso):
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


def bind(bounds: tuple[Any, Any] | None, prox: Spec, layout: Layout) -> Penalty | None:
    if bounds is None and prox is None:
        return None
    layout.require_real("bounds and prox")
    if isinstance(prox, specs.GroupLasso):
        return _group_lasso(prox, layout)
    if isinstance(prox, specs.Custom):
        return _custom(prox, layout)
    lower, upper = bounds or (None, None)
    return Separable(
        l1=layout.pack_prefix(prox and prox.l1, 0.0, "prox"),
        l2=None if prox is None or prox.l2 is None else layout.pack_prefix(prox.l2, 0.0, "prox"),
        lower=layout.pack_prefix(lower, -np.inf, "bounds"),
        upper=layout.pack_prefix(upper, np.inf, "bounds"),
    )


def is_valid(penalty: Penalty | None) -> Array | bool:
    """The traced counterpart of the checks above."""
    if not isinstance(penalty, Separable):
        return True
    faults = vectors.sums(
        lambda l1, lower, upper: (~((lower <= upper) & (l1 >= 0)),),
        penalty.l1,
        penalty.lower,
        penalty.upper,
    )
    return faults[0] == 0


def _group_lasso(spec: specs.GroupLasso, layout: Layout) -> Coupled:
    def number(labels: Any, shape: tuple[int, ...]) -> Array:
        """Renumber one leaf's labels from zero."""
        labels = jnp.broadcast_to(labels, shape).ravel()
        return jnp.searchsorted(jnp.sort(labels), labels).reshape(shape)

    labels = layout.spread(spec.groups, 0, "groups")
    ids = [number(leaf, shape) for leaf, shape in zip(labels, layout.shapes)]

    def over_groups(reduce: Callable[..., Array], v: Vector) -> Vector:
        """Give each entry the reduction of v over its group."""
        leaves = zip(layout.split(v), ids)
        return layout.join([reduce(v.ravel(), i.ravel(), i.size)[i] for v, i in leaves])

    def norms(x: Vector) -> Vector:
        squares = over_groups(jax.ops.segment_sum, vectors.mul(x, x))
        return jax.tree.map(
            lambda s: jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0), squares
        )

    strength = over_groups(jax.ops.segment_max, layout.pack_prefix(spec.strength, 0.0, "prox"))

    def value(x: Vector) -> Array:
        return vectors.sums(
            lambda w, x, norm: (w * x * vectors.ratio(x, norm, 0.0),), strength, x, norms(x)
        )[0]

    def prox(v: Vector, steps: Vector) -> Vector:
        def shrink(v: Array, norm: Array, step: Array, w: Array) -> Array:
            kept = (norm > step * w) | (w == 0)
            return jnp.where(kept, v * (1 - vectors.ratio(step * w, norm, 0.0)), 0)

        return jax.tree.map(shrink, v, norms(v), steps, strength)

    def admit(diagonal: Vector) -> Vector:
        tied = over_groups(jax.ops.segment_min, diagonal)
        return jax.tree.map(lambda w, d, tied: jnp.where(w == 0, d, tied), strength, diagonal, tied)

    return Coupled(value, prox, admit, project=lambda x: x, is_custom=False)


def _custom(spec: specs.Custom, layout: Layout) -> Coupled:
    def smallest(steps: Vector) -> Array:
        return functools.reduce(
            jnp.minimum, [jnp.min(s, initial=jnp.inf) for s in jax.tree.leaves(steps)]
        )

    def prox(v: Vector, steps: Vector) -> Vector:
        step = () if spec.penalty is None else (smallest(steps),)
        return layout.pack(spec.prox(layout.unpack(v), *step, *spec.args, **spec.kwargs))

    def value(x: Vector) -> Array:
        h = 0.0 if spec.penalty is None else spec.penalty(layout.unpack(x), *spec.args)
        return jnp.asarray(h, layout.dtype)

    def project(x: Vector) -> Vector:
        nearby = prox(x, jax.tree.map(jnp.ones_like, x))
        return nearby if spec.penalty is None else vectors.where(jnp.isfinite(value(x)), x, nearby)

    def admit(diagonal: Vector) -> Vector:
        return jax.tree.map(lambda d: jnp.full_like(d, smallest(diagonal)), diagonal)

    return Coupled(value, prox, admit, project, is_custom=True)
