"""The arguments that `minimize` and `sweep` share: checked, tidied and compiled for."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from accgraal_jax import binding, inputs, options
from accgraal_jax.solver.problem import Call
from accgraal_jax.solver.setup import Settings


def tidy(settings: Settings, call: Call) -> Call:
    if not callable(settings.fun.value):
        raise TypeError(f"fun must be callable, got {type(settings.fun.value).__name__}.")
    penalised = call.bounds is not None or call.prox is not None
    options.check(settings.variant, settings.metric, settings.memory, penalised)
    bounds, prox = binding.normalise(call.bounds, call.prox)
    limits = {}
    for name in ("tol", "gtol", "max_steps"):
        limit = getattr(call, name)
        if limit is None and name != "max_steps":
            continue
        if (
            limit is None
            or np.ndim(limit) != 0
            or (isinstance(limit, int | float) and not limit >= 0)
        ):
            raise ValueError(f"{name} must be one number, zero or more, got {limit!r}.")
        limits[name] = float(limit) if isinstance(limit, int) else limit  # so that it is traced
    args = call.args if isinstance(call.args, tuple) else (call.args,)
    return call._replace(
        x0=inputs.as_start(call.x0),
        args=inputs.as_arrays(args, "args"),
        bounds=bounds,
        prox=prox,
        **limits,
    )


def run_compiled(program: Callable[..., Any], options: Hashable, call: Call) -> Any:
    """`program(options, call)` under `jax.jit`, with only the call's arrays traced."""
    arrays, remainder = inputs.partition(call)
    traced, remainders = _compile(program, options, remainder)(arrays)
    return inputs.combine(traced, remainders.value)


@functools.lru_cache(maxsize=128)  # bounded, because each entry keeps its objective's data alive
def _compile(program: Callable[..., Any], options: Hashable, remainder: Hashable) -> Any:
    def minimize(arrays: list[Any]) -> tuple[list[Any], "_Remainder"]:
        results, rest = inputs.partition(program(options, inputs.combine(arrays, remainder)))
        return results, _Remainder(rest)

    return jax.jit(minimize)


@jax.tree_util.register_static
class _Remainder(inputs.Static):
    """Carries the leaves of a result that are not arrays out through `jax.jit`."""
