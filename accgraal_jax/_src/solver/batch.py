"""What `sweep` and `path` share: a call whose arrays may have an axis of lanes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accgraal_jax._src.inputs import binding
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.inputs.static import Static, combine, is_traceable, partition
from accgraal_jax._src.solver import arguments
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.conclusion import conclude
from accgraal_jax._src.solver.lanes import Lanes
from accgraal_jax._src.solver.run import Ending

Axes = tuple[int | None, ...]  # for each array of a call


def traced(
    fun: Any, settings: Settings, given: Call, in_axes: Any, other_axes: Any, lazy: bool = False
) -> tuple[Call, Axes, int]:
    """The call, its axes, and the unknowns of a lane. `other_axes` follow `args` as in a `Call`."""
    call = arguments.tidy(settings, given, lazy)
    try:
        x0_axes, args_axes = (in_axes, in_axes) if isinstance(in_axes, int | None) else in_axes
        axes = _array_axes(Call(x0_axes, args_axes, *other_axes), call)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in_axes must be a pytree prefix of (x0, args): {error}") from None
    arrays, remainder = partition(call)
    shapes = [(np.shape(a), axis) for a, axis in zip(arrays, axes) if axis is not None]
    counts = sorted({s[axis] if -len(s) <= axis < len(s) else 0 for s, axis in shapes})
    if len(counts) != 1 or counts == [0]:
        raise ValueError(
            f"The mapped axes must exist and have one nonzero size, got sizes {counts}."
        )
    lane = combine(list(map(_one_lane, arrays, axes)), remainder)
    layout = Layout(lane.x0, "x0")
    if other_axes[0] is None:
        binding.check_bounds(given.bounds, call.bounds, layout)
    call = arguments.traced(fun, settings.has_aux, call, lane)
    closed_over = len(partition(call)[0]) - len(axes)  # those come last
    return call, axes + (None,) * closed_over, layout.size


def lanes_first(call: Call, axes: Axes) -> Call:
    arrays, remainder = partition(call)
    moved = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes)]
    return combine(moved, remainder)


def split(call: Call, axes: Axes) -> tuple[Lanes, Any]:
    """The arrays of a call that has its lanes first, and the remainder."""
    arrays, remainder = partition(call)
    return Lanes.split(arrays, [axis is not None for axis in axes]), remainder


def conclude_all(
    settings: Settings, lanes: Lanes, remainder: Any, endings: Ending, width: int
) -> tuple[list[Any], Static]:
    """The partition of the `Solution`. A derivative keeps nothing of one chunk for the next."""

    @jax.checkpoint
    def report(lane_and_ending: tuple[list[Any], Ending]) -> tuple[list[Any], Static]:
        lane, ending = lane_and_ending
        results, rest = partition(
            conclude(settings, combine(lanes.beside(lane), remainder), ending)
        )
        return results, Static(rest)

    return lax.map(report, (lanes.mapped, endings), batch_size=width if width > 1 else None)


def _array_axes(prefix: Call, call: Call) -> Axes:
    axes: list[int | None] = []

    def extend(axis: int | None, subtree: Any) -> None:
        axes.extend(axis for leaf in jax.tree.leaves(subtree) if is_traceable(leaf))

    jax.tree.map(extend, prefix, call, is_leaf=lambda node: node is None)
    return tuple(axes)


def _one_lane(array: Any, axis: int | None) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    shape = aval.shape if axis is None else tuple(np.delete(aval.shape, axis).tolist())
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type)
