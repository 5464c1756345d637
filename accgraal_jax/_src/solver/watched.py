"""`minimize` with a progress bar. The host drives the outer loop, so that Ctrl-C can stop it."""

import dataclasses
import time

import jax
import numpy as np
from jax import Array

from accgraal_jax._src.inputs.static import combine, partition
from accgraal_jax._src.method.segment import Point
from accgraal_jax._src.newton.cancellation import Cancelled
from accgraal_jax._src.solver import run
from accgraal_jax._src.solver.arguments import Call, Settings, run_compiled
from accgraal_jax._src.solver.conclusion import conclude_whole
from accgraal_jax._src.solver.loop import Loop
from accgraal_jax._src.solver.progress import Bar
from accgraal_jax._src.solver.schedule import Run
from accgraal_jax._src.solver.solution import Solution

Options = tuple[Settings, int | None]  # and the steps of history
_SECONDS = 0.1  # for one turn of the host's loop


def minimize(options: Options, call: Call) -> Solution:
    bar, (arrays, remainder) = Bar("step"), partition(call)
    call = combine(jax.device_put(arrays), remainder)
    start, current, active = run_compiled(_begin, options, call)
    steps = np.int32(1)
    try:
        while active:
            before, clock = current.walk.steps, time.perf_counter()
            current, active = run_compiled(
                _advance, options, call._replace(carry=(start, current, steps))
            )
            bar.advance(current.walk.steps - before, value=current.walk.state.best.value)
            taken, seconds = int(current.walk.steps - before), time.perf_counter() - clock
            steps = np.int32(np.clip(_SECONDS * taken / seconds, 1, 4 * taken + 1))
    finally:
        bar.close(current.walk.steps)
    return run_compiled(_end, options, call._replace(carry=(start, current, steps)))


def _pose(options: Options, call: Call) -> tuple[Loop, Run]:
    return run.begin(options[0], call._replace(carry=None), options[1], lanes=1)


def _begin(options: Options, call: Call) -> tuple[tuple[Point, Cancelled], Run, Array]:
    loop, first = _pose(options, call)
    return (loop.start, loop.cancelled), first, loop.is_active(first)


def _advance(options: Options, call: Call) -> tuple[Run, Array]:
    (start, cancelled), current, steps = call.carry
    loop = dataclasses.replace(_pose(options, call)[0], start=start, cancelled=cancelled)
    current = loop.advance(current, steps)
    return current, loop.is_active(current)


def _end(options: Options, call: Call) -> Solution:
    return conclude_whole(options[0], call, run.finish(_pose(options, call)[0], call.carry[1]))
