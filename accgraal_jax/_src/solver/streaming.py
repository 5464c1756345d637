"""Feed a compiled program one block of lanes at a time, from the host."""

import collections
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from accgraal_jax._src.inputs.static import combine
from accgraal_jax._src.solver.progress import Bar

CORES = os.cpu_count() or 1


def stream(
    program: Any,
    prepare: Callable[[list[Any]], list[Any]],
    inputs: list[tuple[Any, int | None]],
    block: int,
    threads: int,
    bar: Bar | None,
) -> Any:
    """Run a jitted program on `inputs`, each with its mapped axis, after `prepare` has seen them.

    One block keeps only one core busy, hence the threads. They run nothing but compiled code, since
    JAX's settings are local to a thread.
    """
    count = next(np.shape(array)[axis] for array, axis in inputs if axis is not None)
    starts = [*range(0, count - block, block), count - block]  # the last block overlaps

    def lanes_from(start: int, arrays: list[Any]) -> list[Any]:
        blocks = (
            known if axis is None else _slice(array, axis, start, block)
            for known, (array, axis) in zip(arrays, inputs)
        )
        return jax.device_put(prepare(list(blocks)))

    first = lanes_from(0, [array for array, _ in inputs])  # it also puts the shared ones in place
    compiled = program.lower(first).compile()
    outputs: list[np.ndarray] = []
    pending: collections.deque[tuple[int, Future[Any]]] = collections.deque()

    def collect(done: int) -> tuple[int, Any]:
        start, future = pending.popleft()
        results, rest = future.result()
        if not outputs:
            outputs.extend(np.empty((count, *r.shape[1:]), r.dtype) for r in results)
        for output, result in zip(outputs, results):
            output[start : start + block] = result
        if bar is not None:
            bar.advance(start + block - done)
        return start + block, (results, rest)

    pool, done = ThreadPoolExecutor(threads), 0
    try:
        for start in starts:
            arrays = first if start == 0 else lanes_from(start, first)
            pending.append(
                (start, pool.submit(lambda a: jax.block_until_ready(compiled(a)), arrays))
            )
            while len(pending) > (2 * threads if start < starts[-1] else 0):
                done, (results, rest) = collect(done)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        if bar is not None:
            bar.close(done)
    if len(starts) > 1:
        home = min(results[0].devices(), key=lambda d: d.id) if results[0].committed else None
        results = jax.device_put(outputs, home)
    return combine(results, rest.value)


def _slice(array: Any, axis: int, start: int, length: int) -> Any:
    return array[(slice(None),) * (axis % array.ndim) + (slice(start, start + length),)]
