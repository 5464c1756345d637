"""Many problems at once, through a pool of lanes that is refilled as they finish."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from accgraal_jax import inputs, vectors
from accgraal_jax.solver import arguments, outcome
from accgraal_jax.solver.outcome import Outcome
from accgraal_jax.solver.problem import Call
from accgraal_jax.solver.progress import Bar
from accgraal_jax.solver.setup import Settings, build_loop
from accgraal_jax.solver.solution import Solution
from accgraal_jax.solver.state import Run

_ROUND = 50  # the most steps between refills; shorter rounds mean more surveys of the whole pool
# The work of one step of the whole pool: on a CPU it should stay in cache.
_POOL_WORK = {"cpu": 2**21}
_ACCELERATOR_POOL_WORK = 2**28


class _Plan(NamedTuple):
    settings: Settings
    axes: tuple[int | None, ...]  # for each leaf of the call
    chunk_size: int | None
    devices: tuple[Any, ...]
    progress: bool


def sweep(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    in_axes: Any = (None, 0),
    has_aux: bool = False,
    tol: Any = None,
    gtol: Any = None,
    max_steps: Any = 10_000,
    variant: str = "one_call",
    metric: str | None = "auto",
    memory: int | None = None,
    bounds: Any = None,
    prox: Any = None,
    bounds_axes: Any = None,
    prox_axes: Any = None,
    chunk_size: int | None = None,
    devices: Sequence[Any] | None = None,
    progress: bool = False,
) -> Solution:
    """Solve many problems: `jax.vmap(minimize)` with bounded memory and no waiting on slow lanes.

    The other arguments are those of `minimize`. The solution has no `state` or `history`.

    Args:
        in_axes: As for `jax.vmap`, over `(x0, args)`.
        bounds_axes: The mapped axes of `bounds`.
        prox_axes: The mapped axes of `prox`; 0 for a path of strengths.
        chunk_size: The lanes that run together on a device. By default it follows their cost.
        devices: The devices to spread the lanes over. By default, all. A mesh that is set
            takes their place.
        progress: Whether to show a tqdm bar of finished lanes.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> sols = ag.sweep(lambda x, c: (x - c) ** 2, 0.0, ([1, 2, 3],), in_axes=(None, (0,)))
        >>> print(*(f"{x:.2f}" for x in sols.x))
        1.00 2.00 3.00
    """
    settings = Settings(inputs.Static(fun), has_aux, variant, metric, memory)
    call = arguments.tidy(settings, Call(x0, args, bounds, prox, tol, gtol, max_steps))
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer, got {chunk_size!r}.")
    try:
        x0_axes, args_axes = (in_axes, in_axes) if isinstance(in_axes, int) else in_axes
        prefix = Call(x0_axes, args_axes, bounds_axes, prox_axes, None, None, None)
        axes = _leaf_axes(prefix, call)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in_axes must be a pytree prefix of (x0, args): {error}") from None
    plan = _Plan(settings, axes, chunk_size, tuple(devices or jax.devices()), progress)
    return arguments.run_compiled(_sweep, plan, call)


def _leaf_axes(prefix: Call, call: Call) -> tuple[int | None, ...]:
    axes: list[int | None] = []

    def extend(axis: int | None, subtree: Any) -> None:
        axes.extend(
            axis if inputs.is_traceable(leaf) else None for leaf in jax.tree.leaves(subtree)
        )

    jax.tree.map(extend, prefix, call, is_leaf=lambda node: node is None)
    return tuple(axes)


def _sweep(plan: _Plan, call: Call) -> Solution:
    arrays, remainder = inputs.partition(call)
    shared = [a if axis is None else None for a, axis in zip(arrays, plan.axes)]
    mapped = [
        None if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, plan.axes)
    ]
    counts = sorted({len(leaf) for leaf in jax.tree.leaves(mapped)})
    if len(counts) != 1 or counts == [0]:
        raise ValueError(
            f"The mapped axes must exist and have one nonzero size, got sizes {counts}."
        )
    (count,) = counts
    bar = Bar("problem", count) if plan.progress else None
    static = []  # the leaves of a solution that are not arrays

    def on_device(shared: list[Any], mapped: list[Any], real: Array) -> list[Any]:
        def call_of(lane: list[Any], shared: list[Any] = shared) -> Call:
            return inputs.combine([s if m is None else m for s, m in zip(shared, lane)], remainder)

        def conclude(lane_and_outcome: tuple[list[Any], Outcome]) -> list[Any]:
            lane, ending = lane_and_outcome
            results, rest = inputs.partition(outcome.conclude(plan.settings, call_of(lane), ending))
            static.append(rest)
            return results

        endings, width = _run_pool(plan, call_of, lax.stop_gradient(mapped), real, bar)
        return lax.map(conclude, (mapped, endings), batch_size=width)

    mesh: Any = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or (mesh.empty and len(plan.devices) == 1):
        results = on_device(shared, mapped, jnp.ones(count, bool))
    else:
        mesh = Mesh(np.array(plan.devices), ("lanes",)) if mesh.empty else mesh
        results = _over_devices(on_device, mesh, shared, mapped, count)
    solution = inputs.combine(results, static[0])
    if bar is not None:
        bar.close(jnp.sum(solution.status))
    return solution


def _over_devices(
    on_device: Callable[..., Any], mesh: Any, shared: Any, mapped: Any, count: int
) -> Any:
    """Give each device an equal share of lanes. Copies of the last lane fill the last share."""

    def place(tree: Any, spec: PartitionSpec) -> Any:
        return jax.reshard(tree, spec) if mesh.are_all_axes_explicit else tree

    whole, lanes, padding = PartitionSpec(), PartitionSpec(mesh.axis_names), -count % mesh.size
    if padding:
        mapped = jax.tree.map(
            lambda a: jnp.concatenate([a, *[a[-1:]] * padding]), place(mapped, whole)
        )
    spread = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, lanes, lanes), out_specs=lanes, check_vma=False
    )
    results = spread(
        place(shared, whole), *place((mapped, jnp.arange(count + padding) < count), lanes)
    )
    return jax.tree.map(lambda a: a[:count], place(results, whole)) if padding else results


def _run_pool(
    plan: _Plan, call_of: Callable[[Any], Call], mapped: list[Any], real: Array, bar: Bar | None
) -> tuple[Outcome, int]:
    """The outcome of every lane, and the width of the pool."""
    count = len(real)
    work = []

    def lanes_at(index: Array) -> list[Any]:
        return jax.tree.map(lambda a: a.at[index].get(mode="clip"), mapped)

    def start(lane: list[Any]) -> Run:
        loop = build_loop(plan.settings, call_of(lane))
        work.append(loop.problem.work.total)
        return loop.start()

    def advance(lane: list[Any], run: Run) -> tuple[Run, Array, Outcome]:
        loop = build_loop(plan.settings, call_of(lane))
        run = loop.round(run, _ROUND if width < count else None)
        return run, loop.is_active(run), outcome.summarise(run, loop.problem.penalty)

    one_run = jax.eval_shape(start, jax.tree.map(lambda a: a[0], mapped))
    budget = _POOL_WORK.get(plan.devices[0].platform, _ACCELERATOR_POOL_WORK)
    fitting = max(int(budget / (work[0] + 4 * vectors.size(one_run))), 2)
    width = min(plan.chunk_size or fitting, count)

    def refill(carry: tuple[Array, Run, Outcome]) -> tuple[Array, Run, Outcome]:
        index, runs, endings = carry
        runs, active, latest = jax.vmap(advance)(lanes_at(index), runs)
        done = ~active & (index < count)
        slots = jnp.where(done, index, count)
        endings = jax.tree.map(
            lambda all, new: all.at[slots].set(new, mode="drop"), endings, latest
        )
        if bar is not None:
            bar.advance(jnp.sum(done & real.at[index].get(mode="clip")))
        index = jnp.where(done, jnp.max(index) + jnp.cumsum(done, dtype=index.dtype), index)
        fresh = jax.vmap(start)(lanes_at(index))
        return index, jax.vmap(vectors.where)(done & (index < count), fresh, runs), endings

    index = jnp.arange(width, dtype=jnp.int32)
    one_ending = jax.eval_shape(lambda run: outcome.summarise(run, None), one_run)
    endings = jax.tree.map(lambda a: jnp.zeros((count, *a.shape), a.dtype), one_ending)
    carry = index, jax.vmap(start)(lanes_at(index)), endings
    return lax.while_loop(lambda carry: jnp.any(carry[0] < count), refill, carry)[2], width
