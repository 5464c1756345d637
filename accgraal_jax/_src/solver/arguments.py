"""The arguments that the entry points share: checked, traced and compiled for."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from accgraal_jax._src import precision, vectors
from accgraal_jax._src.control import follow, known
from accgraal_jax._src.inputs import binding, conversion, options
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.inputs.static import Static, arrays_of, combine, partition
from accgraal_jax._src.inputs.tracing import Traced, trace
from accgraal_jax._src.method.penalty import Penalty
from accgraal_jax._src.vectors import Vector
from accgraal_jax.prox import Custom


class Settings(NamedTuple):
    """The arguments that shape the compiled program."""

    has_aux: bool
    variant: str = "one_call"
    metric: str | None = "auto"
    memory: int | None = None


class Functions(NamedTuple):
    """The user's functions. Each takes x, and then the arrays of its other arguments."""

    fun: Traced
    prox: Traced | None = None
    penalty: Traced | None = None


class Call(NamedTuple):
    """The arguments that may hold arrays. Tracing leaves only those of `args` and custom `prox`."""

    x0: Any
    args: Any
    bounds: tuple[Any, Any] | None = None
    prox: Any = None
    equality: tuple[Any, Any] | None = None
    tol: Any = None
    gtol: Any = None
    max_steps: Any = None
    state: Any = None
    functions: Any = None
    carry: Any = None  # of a loop that the host drives

    def objective(self, layout: Layout) -> Callable[[Vector], tuple[Array, Any]]:
        """`fun` on the working vector, as (value, aux)."""
        return lambda x: self.functions.fun(layout.unpack(x), self.args)

    def penalty(self, layout: Layout) -> Penalty | None:
        _, prox, penalty = self.functions
        spec = (
            self.prox
            if prox is None
            else Custom(prox=prox, penalty=penalty, args=(self.prox,), kwargs={})
        )
        return binding.bind(self.bounds, spec, layout, self.equality)


def tidy(settings: Settings, call: Call, lazy: bool = False) -> Call:
    penalised = any(part is not None for part in (call.bounds, call.prox, call.equality))
    options.check(settings.variant, settings.metric, settings.memory, penalised)
    bounds, prox = binding.normalise(call.bounds, call.prox)
    limits = {}
    for name in ("tol", "gtol", "max_steps"):
        limit = getattr(call, name)
        if limit is None and name != "max_steps":
            continue
        if limit is None or np.ndim(limit) != 0 or (known(limit) and not float(limit) >= 0):
            raise ValueError(f"{name} must be one number, zero or more, got {limit!r}.")
        limits[name] = float(limit) if isinstance(limit, int) else limit  # so that it is traced
    args = call.args if isinstance(call.args, tuple) else (call.args,)
    return call._replace(
        x0=conversion.as_start(call.x0),
        args=conversion.as_arrays(args, "args", lazy=lazy),
        bounds=bounds,
        prox=prox,
        equality=binding.normalise_equality(call.equality, prox),
        **limits,
    )


def traced(fun: Any, has_aux: bool, call: Call, lane: Call | None = None) -> Call:
    """The call with its functions traced, for one `lane` of it if it is a batch."""
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {type(fun).__name__}.")
    functions = _trace_functions(fun, has_aux, lane or call)
    if lane is None and jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, x will vary between devices wherever anything else does.
        x0, remainder = partition(call.x0)
        call = call._replace(x0=combine(follow(x0, (call, functions)), remainder))
        functions = _trace_functions(fun, has_aux, call)
    prox = arrays_of(call.prox) if isinstance(call.prox, Custom) else call.prox
    return call._replace(args=arrays_of(call.args), prox=prox, functions=functions)


def _trace_functions(fun: Callable[..., Any], has_aux: bool, call: Call) -> Functions:
    layout, spec = Layout(call.x0, "x0"), call.prox
    x = layout.widened()
    objective = trace(lambda x, args: _value_and_aux(fun(x, *args), has_aux), x, call.args)
    if not isinstance(spec, Custom):
        return Functions(objective)
    if spec.penalty is None:
        return Functions(objective, trace(lambda v, s: s.prox(v, *s.args, **s.kwargs), x, spec))
    step = _scalar_like.eval_shape([a for a in arrays_of(x) if a.dtype == layout.dtype])
    return Functions(
        objective,
        trace(lambda v, step, s: s.prox(v, step, *s.args), x, step, spec),
        trace(lambda x, s: jnp.asarray(s.penalty(x, *s.args)), x, spec),
    )


_scalar_like = jax.jit(vectors.largest)


def _value_and_aux(output: Any, has_aux: bool) -> tuple[Array, Any]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError("With has_aux=True, fun must return a pair (value, aux).")
    value, aux = output if has_aux else (output, None)
    if not isinstance(value, jax.Array | float | int):
        raise TypeError(
            f"fun must return a scalar, got a {type(value).__name__}. If it returns "
            "(value, aux), pass has_aux=True."
        )
    if jnp.shape(value) != () or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise TypeError(
            f"fun must return a real floating-point scalar, got {jax.typeof(value)}. "
            "Reduce it, for example with jnp.sum."
        )
    return jnp.asarray(value), aux


def run_compiled(program: Callable[..., Any], options: Hashable, call: Call) -> Any:
    """`program(options, call)` under `jax.jit`, with only the call's arrays traced."""
    arrays, remainder = partition(call)
    results, rest = jitted(program, options, remainder)(arrays)
    return combine(results, rest.value)


# At about 1,300 memory maps each, these take half of the 65,530 that Linux allows a process.
@functools.lru_cache(maxsize=24)
def jitted(program: Callable[..., Any], options: Hashable, remainder: Hashable) -> Any:
    """It takes a call's arrays, and returns the partition of the program's result."""

    def minimize(arrays: list[Any]) -> tuple[list[Any], Static]:
        with precision.highest():
            results, rest = partition(program(options, combine(arrays, remainder)))
        return results, Static(rest)

    return jax.jit(minimize)
