"""The user's call, traced once into a function of the working vector."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from accgraal_jax import binding
from accgraal_jax.layout import Layout
from accgraal_jax.method.penalty import Penalty, ridge
from accgraal_jax.method.segment import Point
from accgraal_jax.solver.work import Work
from accgraal_jax.vectors import Vector

T = TypeVar("T")


class Call(NamedTuple):
    """The arguments of `minimize` that may hold arrays."""

    x0: Any
    args: Any
    bounds: tuple[Any, Any] | None
    prox: binding.Spec
    tol: Any
    gtol: Any
    max_steps: Any
    state: Any = None


class Hoisted:
    """A traced function, as `apply(data, *args)`: all that it closed over is in `data`."""

    def __init__(self, function: Callable[..., Any], *example: Any) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
        self.jaxpr, self.data = closed.jaxpr, list(closed.consts)
        self.output = shapes

    def apply(self, data: list[Any], *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.jaxpr, data, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs)


@dataclass(frozen=True)
class Problem:
    """Minimise `smooth` + `penalty` from x0."""

    smooth: Callable[[Vector], Array]
    penalty: Penalty | None
    x0: Vector
    value_eps: float  # the precision in which the objective computes its value
    work: Work

    def evaluate(self, x: Vector) -> Point:
        value, grad = jax.value_and_grad(self.smooth)(x)
        return Point(x=x, value=value, grad=grad)

    def total(self, point: Point) -> Array:
        """f + h."""
        return point.value + (0.0 if self.penalty is None else self.penalty.value(point.x))


def objective(
    fun: Callable[..., Any], has_aux: bool, call: Call, layout: Layout
) -> Callable[[Vector], tuple[Array, Any]]:
    """`fun` on the working vector, as (value, aux), with its output checked."""

    def evaluate(x: Vector) -> tuple[Array, Any]:
        # By default, accelerators round float32 products to three digits: too few to converge.
        exact = None if jax.default_backend() == "cpu" else "highest"
        with jax.default_matmul_precision(jax.default_matmul_precision.value or exact):
            output = fun(layout.unpack(x), *call.args)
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

    return evaluate


def pose(fun: Callable[..., Any], has_aux: bool, call: Call) -> Problem:
    """The problem, cut off from differentiation: derivatives come from `implicit`."""
    layout = Layout(call.x0, "x0")
    bounds, prox, x0 = jax.tree.map(_detach, (call.bounds, call.prox, layout.pack(call.x0)))
    penalty = binding.bind(bounds, prox, layout)
    evaluate = objective(fun, has_aux, call, layout)
    traced = Hoisted(lambda x: evaluate(x)[0], x0)
    given = traced.data, bounds, prox, call.tol, call.gtol, call.max_steps, call.state
    x0, unfollowed = follow(x0, jax.tree.map(_detach, given)), x0
    if jax.tree.map(jax.typeof, x0) != jax.tree.map(jax.typeof, unfollowed):
        traced = Hoisted(lambda x: evaluate(x)[0], x0)
    data = jax.tree.map(_detach, traced.data)

    def smooth(x: Vector) -> Array:
        return traced.apply(data, x).astype(layout.dtype) + ridge(penalty, x)

    return Problem(
        smooth=smooth,
        penalty=penalty,
        x0=x0 if penalty is None else penalty.project(x0),
        value_eps=max(float(jnp.finfo(d).eps) for d in (traced.output.dtype, layout.dtype)),
        work=Work.of(traced.jaxpr),
    )


def follow(tree: T, inputs: Any) -> T:
    """The same tree, with every leaf formally dependent on every input.

    Under `shard_map`, or `vmap` over a sharded batch, a loop's carry must vary from the start as
    it will later. The compiler removes these selects.
    """
    traced = [leaf for leaf in jax.tree.leaves(inputs) if isinstance(leaf, jax.core.Tracer)]
    anything = functools.reduce(operator.or_, (jnp.any(leaf == leaf) for leaf in traced), False)
    return jax.tree.map(lambda leaf: jnp.where(anything, leaf, leaf), tree)


def _detach(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
