"""A user's function, traced afresh on each call and split into a program and its data.

The trace sees what a direct call would see. Equal programs share compiled code, whatever their
data, and a program does not refer to its data.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from accgraal_jax._src import precision
from accgraal_jax._src.inputs.static import Static, arrays_of, combine, partition

_RULE_DEPTH = 2  # the solver takes second derivatives
_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
_JAX_SOURCES = os.path.join(os.path.dirname(jax.__file__), "")


class Operation(NamedTuple):
    """An equation of a jaxpr, with numbers for its variables."""

    equation: JaxprEqn
    operands: list[int]
    results: list[int]


@dataclass(frozen=True)
class Program:
    """Variables are numbered as they appear, from the arguments on."""

    key: Hashable
    operations: list[Operation] = field(compare=False)
    constants: dict[int, Any] = field(compare=False)
    data_variables: tuple[int, ...]
    outputs: tuple[int, ...]
    output_dtypes: tuple[Any, ...]
    remainder: Hashable  # of the output


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """Call it with arguments like those that it was traced with. Only their arrays count."""

    arrays: list[Any]  # that the function closed over
    floats: list[Any]
    program: Program = field(metadata={"static": True})

    def __call__(self, *args: Any) -> Any:
        program = self.program
        values = dict(enumerate(arrays_of(args)))
        values |= program.constants | dict(zip(program.data_variables, self.arrays + self.floats))
        for equation, operands, results in program.operations:
            values.update(zip(results, precision.bind(equation, [values[v] for v in operands])))
        return combine([values[v] for v in program.outputs], program.remainder)


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """`args` may hold `jax.ShapeDtypeStruct`s in place of arrays."""
    arrays, remainder = partition(args)
    output_remainder = []

    def on_arrays(arrays: list[Any]) -> list[Any]:  # a new function, which JAX has not cached
        outputs, rest = partition(function(*combine(arrays, remainder)))
        output_remainder.append(rest)
        return outputs

    with precision.highest():
        closed = jax.make_jaxpr(on_arrays)(arrays)
        flat = _Flattener(len(closed.invars))
        outputs = flat.inline(closed, range(len(closed.invars)))
    data = flat.arrays | flat.floats
    constants = ((variable, _value_key(value)) for variable, value in flat.constants.items())
    key = *closed.in_avals, *flat.keys, *constants
    program = Program(
        key=_Hashed(key),
        operations=flat.operations,
        constants=flat.constants,
        data_variables=tuple(data),
        outputs=tuple(outputs),
        output_dtypes=tuple(aval.dtype for aval in closed.out_avals),
        remainder=output_remainder[0],
    )
    return Traced(list(flat.arrays.values()), list(flat.floats.values()), program)


class _Hashed(tuple[Hashable, ...]):
    """A tuple that is hashed once."""

    _hash: int

    def __hash__(self) -> int:
        if not hasattr(self, "_hash"):
            self._hash = super().__hash__()
        return self._hash


class _Flattener:
    """Lists a jaxpr's operations, with those of jitted helpers in line, and takes out the data."""

    def __init__(self, arguments: int) -> None:
        self.count = arguments
        self.operations: list[Operation] = []
        self.keys: list[Hashable] = []
        self._results: dict[Hashable, list[int]] = {}
        self.arrays: dict[int, Any] = {}
        self.floats: dict[int, Any] = {}
        self.constants: dict[int, Any] = {}

    def _new(self, store: dict[int, Any] | None = None, value: Any = None) -> int:
        if store is not None:
            store[self.count] = value
        self.count += 1
        return self.count - 1

    def inline(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        numbers = dict(zip(closed.invars, arguments))
        for variable, value in zip(closed.constvars, closed.consts):
            numbers[variable] = self._new(self.arrays, _as_argument(value, variable.aval))

        def read(atom: Any, is_exponent: bool = False) -> int:
            if not isinstance(atom, Literal):
                return numbers[atom]
            value = _as_argument(atom.val, atom.aval)
            # XLA turns a whole power into products, but only if it can see the exponent.
            if not jnp.issubdtype(value.dtype, jnp.inexact) or (is_exponent and value % 1 == 0):
                return self._new(self.constants, atom.val)
            return self._new(self.floats, value)

        for equation in closed.eqns:
            primitive, params = equation.primitive, equation.params
            operands = [read(v, primitive.name == "pow") for v in equation.invars]
            if primitive.name == "jit" and not _constrains_sharding(params):
                results = self.inline(params["jaxpr"], operands)
            else:
                results = self._apply(equation, operands)
            numbers.update(zip(equation.outvars, results))
        return [read(atom) for atom in closed.outvars]

    def _apply(self, equation: JaxprEqn, operands: list[int]) -> list[int]:
        """A repeated operation, such as X @ w, is listed once, or the gradient would repeat it."""
        key = _Hashed((_equation_key(equation, _RULE_DEPTH), *operands))
        if equation.effects or key not in self._results:
            self._results[key] = [self._new() for _ in equation.outvars]
            self.operations.append(Operation(equation, operands, self._results[key]))
            self.keys.append(key)
        return self._results[key]


def _as_argument(value: Any, aval: Any) -> Any:
    is_number = isinstance(value, int | float | complex) or hasattr(value, "__array__")
    return (
        np.asarray(value, aval.dtype) if is_number and not isinstance(value, jax.Array) else value
    )


def _constrains_sharding(params: dict[str, Any]) -> bool:
    shardings = *params["in_shardings"], *params["out_shardings"]
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _equation_key(equation: Any, depth: int) -> Hashable:
    params = equation.params
    if equation.primitive.name in _RULES:
        params = {"primal": params["call_jaxpr"], "rule": _rule_key(equation, depth)}
    avals = (v.aval for v in (*equation.invars, *equation.outvars))
    return equation.primitive, *avals, *((name, _key(p, depth)) for name, p in params.items())


def _key(param: Any, depth: int) -> Hashable:
    """Equal for parameters that compute alike. Data inside a loop or a rule counts by value."""
    if isinstance(param, tuple | list):
        return tuple(_key(part, depth) for part in param)
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param if isinstance(param, int | str | None) else Static(param)
    defined = *param.constvars, *param.invars, *(v for e in param.eqns for v in e.outvars)
    numbers = {variable: number for number, variable in enumerate(defined)}

    def read(atoms: Sequence[Any]) -> Hashable:
        return tuple(_value_key(a.val) if isinstance(a, Literal) else numbers[a] for a in atoms)

    return (
        *map(_value_key, getattr(param, "consts", ())),
        *((_equation_key(equation, depth), read(equation.invars)) for equation in param.eqns),
        read(param.outvars),
    )


def _value_key(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.blake2b(np.asarray(value).tobytes()).digest()


def _rule_key(equation: Any, depth: int) -> Hashable:
    """A custom derivative rule is Python, so it too must be traced, unless it is JAX's own."""
    primitive, params = equation.primitive, equation.params
    source = params[_RULES[primitive.name]].debug_info.func_src_info
    if depth == 0 or (_JAX_SOURCES in source and "custom_derivatives" not in source):
        return source
    operands = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    fixed = params["num_consts"]

    def derivative(*operands: Any) -> Any:
        outputs, pullback = jax.vjp(
            lambda *rest: precision.bind(equation, [*operands[:fixed], *rest]),
            *operands[fixed:],
        )
        return outputs, pullback(outputs)

    try:
        return _key(jax.make_jaxpr(derivative)(*operands), depth - 1)
    except Exception:  # a rule may refuse inputs that the solver never perturbs
        return source
