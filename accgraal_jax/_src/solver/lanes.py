"""A batch of problems, in chunks that are small enough for the cache."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from accgraal_jax._src.newton.work import Work

# The entries that one step of a whole chunk may touch
_CHUNK_ENTRIES = {"cpu": 2**18}
_ACCELERATOR_CHUNK_ENTRIES = 2**28


class Lanes(NamedTuple):
    """Each array of a call is in one of the two lists, and None in the other."""

    shared: list[Any]
    mapped: list[Any]  # along the first axis

    @classmethod
    def split(cls, arrays: list[Any], is_mapped: list[bool]) -> Lanes:
        pairs = list(zip(arrays, is_mapped))
        return cls([None if m else a for a, m in pairs], [a if m else None for a, m in pairs])

    @property
    def number(self) -> int:
        return len(jax.tree.leaves(self.mapped)[0])

    def beside(self, mapped: list[Any]) -> list[Any]:
        """The arrays of a call, with these in place of the mapped ones."""
        return [s if m is None else m for s, m in zip(self.shared, mapped)]

    @property
    def data(self) -> int:
        """The entries that each lane has of its own."""
        return sum(math.prod(a.shape[1:]) for a in jax.tree.leaves(self.mapped))


def chunk_width(work: Work, size: int, data: int, platform: str) -> int:
    """The lanes in a chunk. Batched LAPACK calls can deadlock a CPU in JAX 0.10 and 0.11."""
    if work.calls_lapack and platform == "cpu":
        return 1
    entries = work.entrywise + data + 4 * size * (10 + min(size, 256))
    return max(int(_CHUNK_ENTRIES.get(platform, _ACCELERATOR_CHUNK_ENTRIES) / entries), 1)


def even_width(count: int, most: int, workers: int = 1) -> int:
    """The width, up to `most`, that gives each worker as many chunks with the least overlap."""
    return -(-count // (workers * -(-count // (workers * most))))


def in_chunks(
    solve: Callable[[list[Any], int], Any],
    lanes: Lanes,
    width: int,
    done: Callable[[Array, Array, Any], None] | None = None,
) -> Any:
    """Map `solve(arrays, width)`. `done` hears of each chunk: its lanes, which are new, its result.

    The last chunk overlaps the one before, so that all have one shape and nothing is copied.
    """
    count = lanes.number
    width = min(width, count)

    def solve_chunk(number: Array | int) -> Any:
        first = jnp.minimum(number * width, count - width)
        chunk = lanes.mapped
        if width < count:
            chunk = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, width), chunk)
        if width != 1:
            results = jax.vmap(lambda lane: solve(lanes.beside(lane), max(width, 2)))(chunk)
        else:
            results = solve(lanes.beside(jax.tree.map(lambda a: a[0], chunk)), 1)
            results = jax.tree.map(lambda a: a[None], results)
        if done is not None:
            indices = first + jnp.arange(width)
            done(indices, indices >= number * width, results)
        return results

    def join(chunks: Array) -> Array:
        head = chunks[:-1].reshape((len(chunks) - 1) * width, *chunks.shape[2:])
        return jnp.concatenate([head, chunks[-1, len(head) - count :]])

    if width == count:
        return solve_chunk(0)
    return jax.tree.map(join, lax.map(solve_chunk, jnp.arange(-(-count // width))))


def chunked_under_vmap(
    solve: Callable[[list[Any], int], Any], width: Callable[[Lanes], int]
) -> Callable[[list[Any], int], Any]:
    """`solve(arrays, width)`, which at a width of 1 `jax.vmap` maps in chunks."""
    alone = jax.custom_batching.custom_vmap(lambda arrays: solve(arrays, 1))

    def solve_lane(arrays: list[Any], lanes: int) -> Any:
        return alone(arrays) if lanes == 1 else solve(arrays, lanes)  # there may be an outer vmap

    @alone.def_vmap
    def together(count: int, is_mapped: Any, arrays: list[Any]) -> tuple[Any, Any]:
        lanes = Lanes.split(arrays, is_mapped[0])
        results = in_chunks(solve_lane, lanes, even_width(count, width(lanes)) if count else 0)
        return results, jax.tree.map(lambda _: True, results)

    return solve_lane
