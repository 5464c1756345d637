"""Timing, and the size of a compiled program."""

import re
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(call()), time.perf_counter() - start


def interleaved(calls: dict[Any, Callable[[], Any]], seconds: float = 0.25) -> dict[Any, float]:
    """Median times, taking turns: up to 51 runs each, as fit into `seconds` apiece."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for turn in range(51):
        for name, call in calls.items():
            if turn < 3 and sum(times[name]) < 8 * seconds or sum(times[name]) < seconds:
                times[name].append(timed(call)[1])
    return {name: float(np.median(runs)) for name, runs in times.items()}


def count_kernels(program: str) -> tuple[int, int]:
    """In a compiled program, and in one step: the largest loop that holds no other."""
    computations = re.findall(r"^(?:ENTRY )?(\S+).*\{\n((?:.+\n)*?)\}", program, re.MULTILINE)
    loops = set(re.findall(r" body=([^,\s]+)", program))
    counts = {
        name: len(re.findall(r" (?:fusion|dot|convolution|custom-call)\(", body))
        for name, body in computations
        if " fusion(" in body
    }
    inner = (name for name, body in computations if name in loops and " while(" not in body)
    return sum(counts.values()), max((counts.get(name, 0) for name in inner), default=0)
