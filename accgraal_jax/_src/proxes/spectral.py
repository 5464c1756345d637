"""The nuclear norm and the positive semidefinite cone.

Each prox thresholds a spectrum. Its derivative is written with divided differences, since those of
the singular vectors themselves are infinite where values repeat.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import prox as specs
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.method.penalty import Coupled
from accgraal_jax._src.precision import times
from accgraal_jax._src.vectors import Vector, ratio


def nuclear(spec: specs.Nuclear, layout: Layout) -> Coupled:
    matrices, strengths = _matrices(layout, "nuclear"), layout.spread(spec.strength, 0.0, "prox")
    if any(jnp.ndim(strength) for strength in strengths):
        raise ValueError("ag.prox.nuclear takes one strength for each matrix, not for each entry.")
    strengths = [jnp.asarray(strength, layout.dtype) for strength in strengths]

    def value(x: Vector) -> Array:
        leaves = layout.split(x)
        norms = (strengths[i] * jnp.sum(jnp.linalg.svdvals(leaves[i])) for i in matrices)
        return sum(norms, jnp.zeros((), layout.dtype))

    def prox(v: Vector, steps: Vector) -> Vector:
        leaves, sizes = layout.split(v), layout.split(steps)
        shrunk = {i: _shrink(leaves[i], strengths[i] * jnp.min(sizes[i])) for i in matrices}
        return layout.join([shrunk.get(i, leaf) for i, leaf in enumerate(leaves)])

    valid = jnp.all(jnp.stack(strengths) >= 0)
    return Coupled(value, prox, lambda d: _admit(layout, d), project=lambda x: x, is_valid=valid)


def psd(layout: Layout) -> Coupled:
    for i in _matrices(layout, "psd"):
        if len(set(layout.shapes[i])) > 1:
            raise ValueError(
                f"ag.prox.psd needs square matrices, but {layout.names[i]} has shape "
                f"{layout.shapes[i]}."
            )

    def project(x: Vector) -> Vector:
        return layout.join([_clip((v + v.T) / 2) if v.ndim == 2 else v for v in layout.split(x)])

    return Coupled(
        value=lambda _: jnp.zeros((), layout.dtype),
        prox=lambda v, _: project(v),
        admit=lambda diagonal: _admit(layout, diagonal),
        project=project,
    )


def _matrices(layout: Layout, name: str) -> list[int]:
    if max(map(len, layout.shapes)) != 2:
        raise ValueError(
            f"ag.prox.{name} needs a leaf with two axes and none with more, got shapes "
            f"{layout.shapes}."
        )
    return [i for i, shape in enumerate(layout.shapes) if len(shape) == 2]


def _admit(layout: Layout, diagonal: Vector) -> Vector:
    leaves = layout.split(diagonal)
    return layout.join([jnp.full_like(d, jnp.min(d)) if d.ndim == 2 else d for d in leaves])


def _slopes(values: Array) -> Array:
    """The divided differences of max(·, 0)."""
    kept = jnp.maximum(values, 0)
    return ratio(kept[:, None] + kept[None, :], abs(values)[:, None] + abs(values)[None, :], 1.0)


@jax.custom_jvp
def _shrink(matrix: Array, threshold: Array) -> Array:
    U, s, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    return times(U * jnp.maximum(s - threshold, 0)[None, :], Vt)


@_shrink.defjvp
def _shrink_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (matrix, threshold), (change, threshold_change) = primals, tangents
    U, s, Vt = jnp.linalg.svd(matrix, full_matrices=False)
    kept = jnp.maximum(s - threshold, 0)
    unmoved = (threshold == 0).astype(s.dtype)  # what is kept of a zero singular value
    turning = ratio(kept[:, None] + kept[None, :], s[:, None] + s[None, :], unmoved)
    share = jnp.diagonal(turning)
    left, right = times(U.T, change), times(change, Vt.T)
    core = times(left, Vt.T)
    inside = _slopes(s - threshold) * (core + core.T) / 2 + turning * (core - core.T) / 2
    inside -= jnp.diag((s > threshold) * threshold_change)
    # Along the longer side, the singular vectors also turn out of their span.
    rows = times(inside, Vt) + share[:, None] * (left - times(core, Vt))
    columns = (right - times(U, core)) * share[None, :]
    return times(U * kept[None, :], Vt), times(U, rows) + times(columns, Vt)


@jax.custom_jvp
def _clip(matrix: Array) -> Array:
    values, V = jnp.linalg.eigh(matrix)
    return _compose(V, jnp.diag(jnp.maximum(values, 0)))


@_clip.defjvp
def _clip_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    values, V = jnp.linalg.eigh(*primals)
    core = _slopes(values) * _compose(V.T, *tangents)
    return _compose(V, jnp.diag(jnp.maximum(values, 0))), _compose(V, core)


def _compose(V: Array, core: Array) -> Array:
    """V·core·Vᵀ, exactly symmetric."""
    matrix = times(times(V, core), V.T)
    return (matrix + matrix.T) / 2
