"""Many problems at once, in bounded memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from accgraal_jax._src.control import detach, is_eager, known
from accgraal_jax._src.inputs import conversion
from accgraal_jax._src.inputs.static import Static, combine, partition
from accgraal_jax._src.solver import arguments, batch, run, streaming
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.lanes import Lanes, chunk_width, even_width, in_chunks
from accgraal_jax._src.solver.progress import Bar
from accgraal_jax._src.solver.run import Ending
from accgraal_jax._src.solver.solution import Solution


class _Plan(NamedTuple):
    settings: Settings
    axes: batch.Axes
    width: int  # of a chunk
    mesh: Any  # None for one device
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
    equality: Any = None,
    bounds_axes: Any = None,
    prox_axes: Any = None,
    equality_axes: Any = None,
    chunk_size: int | None = None,
    devices: Any = None,
    progress: bool = False,
) -> Solution:
    """Solve many problems: `jax.vmap(minimize)` in bounded memory, and over several devices.

    Called eagerly, it uses every core of a CPU, reads NumPy arrays and memory maps in `args` one
    chunk at a time, and stops on Ctrl-C.

    The other arguments are those of `minimize`. The solution has no `state` or `history`.

    Args:
        in_axes: As for `jax.vmap`, over `(x0, args)`.
        bounds_axes: The mapped axes of `bounds`.
        prox_axes: The mapped axes of `prox`; 0 for a path of strengths.
        equality_axes: The mapped axes of `equality`; `(None, 0)` for one A and many b.
        chunk_size: The lanes that run together on a device. By default it follows their cost.
        devices: A device, or a sequence or array of them, to spread the lanes over. By default,
            all. A mesh that is set takes their place.
        progress: Whether to show a tqdm bar of finished lanes.

    Returns:
        A `Solution` whose fields have a leading axis of lanes.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> sols = ag.sweep(lambda x, c: (x - c) ** 2, 0.0, ([1, 2, 3],), in_axes=(None, (0,)))
        >>> print(*(f"{x:.2f}" for x in sols.x))
        1.00 2.00 3.00
    """
    settings = Settings(has_aux, variant, metric, memory)
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer, got {chunk_size!r}.")
    chosen = np.ravel(jax.devices() if devices is None else devices)
    mesh, lane_mesh = _meshes(chosen)
    call = Call(x0, args, bounds, prox, equality, tol, gtol, max_steps)
    with jax.sharding.use_abstract_mesh(lane_mesh):
        other_axes = bounds_axes, prox_axes, equality_axes
        call, axes, size = batch.traced(fun, settings, call, in_axes, other_axes, lazy=True)
    arrays, remainder = partition(call)
    mapped = [(array, axis) for array, axis in zip(arrays, axes) if axis is not None]
    count, shares = np.shape(mapped[0][0])[mapped[0][1]], 1 if mesh is None else mesh.size
    work, platform = run.work_of(call), chosen[0].platform
    most = chunk_width(work, size, sum(np.size(array) for array, _ in mapped) // count, platform)
    most = most if chunk_size is None or (work.calls_lapack and most == 1) else chunk_size

    def prepare(arrays: list[Any]) -> Call:
        call = combine([_release(array, mesh) for array in arrays], remainder)
        return call._replace(args=list(conversion.as_arrays(tuple(call.args), "args")))

    if not (is_eager(arrays) and jax.process_count() == 1 and isinstance(mesh, Mesh | None)):
        plan = _Plan(settings, axes, even_width(count, most, shares), mesh, progress)
        return arguments.run_compiled(_sweep, plan, prepare(arrays))
    threads = streaming.CORES if platform == "cpu" and mesh is None else 1
    plan = _Plan(settings, axes, even_width(count, most, shares * threads), mesh, False)
    return streaming.stream(
        arguments.jitted(_sweep, plan, remainder),
        lambda arrays: partition(prepare(arrays))[0],
        list(zip(arrays, axes)),
        min(plan.width * shares, count),
        threads,
        Bar("problem", count) if progress else None,
    )


def _meshes(devices: np.ndarray) -> tuple[Any, Any]:
    """The mesh to spread the lanes over, if any, and the mesh as a lane sees it."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or (mesh.empty and jax.device_count() == 1 and devices[0] in jax.devices()):
        return None, mesh
    mesh = Mesh(devices, ("lanes",)) if mesh.empty else mesh
    manual = (AxisType.Manual,) * len(mesh.axis_names)
    return mesh, mesh.abstract_mesh.update(axis_types=manual)


def _release(array: Any, mesh: Any) -> Any:
    """Bring an array that is committed to other devices onto the mesh."""
    committed = isinstance(array, jax.Array) and known(array) and array.committed
    if committed and isinstance(mesh, Mesh) and array.sharding.device_set != set(mesh.devices.flat):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec()))
    return array


def _sweep(plan: _Plan, call: Call) -> Solution:
    lanes, remainder = batch.split(batch.lanes_first(call, plan.axes), plan.axes)
    bar = Bar("problem", lanes.number) if plan.progress else None

    def solve(arrays: list[Any], width: int) -> Ending:
        return run.solve(plan.settings, combine(arrays, remainder), lanes=width)[0]

    def on_device(shared: list[Any], mapped: list[Any], real: Array) -> tuple[list[Any], Static]:
        def count(indices: Array, new: Array, endings: Ending) -> None:
            if bar is not None:
                bar.advance(jnp.sum(new & real[indices] & (endings.steps >= 0)))

        lanes = Lanes(shared, mapped)
        width = min(plan.width, lanes.number)
        endings = in_chunks(solve, detach(lanes), width, count)
        return batch.conclude_all(plan.settings, lanes, remainder, endings, width)

    if plan.mesh is None:
        results, rest = on_device(*lanes, jnp.ones(lanes.number, bool))
    else:
        results, rest = _over_devices(on_device, plan.mesh, *lanes, lanes.number)
    solution = combine(results, rest.value)
    if bar is not None:
        bar.close(jnp.sum(solution.status))
    return solution


def _over_devices(
    on_device: Callable[..., Any], mesh: Any, shared: Any, mapped: Any, count: int
) -> Any:
    """Give each device an equal share of lanes. Copies of the last lane fill the last share."""

    def place(tree: Any, spec: PartitionSpec) -> Any:
        if mesh.are_all_axes_explicit:
            return jax.reshard(tree, spec)
        return lax.with_sharding_constraint(tree, NamedSharding(mesh, spec))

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
    if not padding:
        return results
    return place(jax.tree.map(lambda a: a[:count], place(results, whole)), whole)
