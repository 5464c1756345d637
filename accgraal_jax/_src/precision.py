"""Matrix products at full precision. Accelerators default to three digits: too few to converge."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn


def highest() -> contextlib.AbstractContextManager[Any]:
    """A context for tracing. A precision that the user has set stands."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def bind(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Apply a traced equation. A CPU is always exact, and asking it selects slower kernels."""
    primitive, params = equation.primitive, equation.params
    apply = functools.partial(primitive.bind, **primitive.get_bind_params(params))
    if primitive is lax.dot_general_p and params["precision"] == (lax.Precision.HIGHEST,) * 2:
        # Named, since a transpose would read None as the precision of its own context.
        on_cpu = functools.partial(apply, precision=(lax.Precision.DEFAULT,) * 2)
        apply = functools.partial(lax.platform_dependent, cpu=on_cpu, default=apply)
    with equation.ctx.manager:
        results = apply(*operands)
    return results if primitive.multiple_results else [results]


def times(left: Array, right: Array, axes: int = 1) -> Array:
    """A tensor product of our own, under the same rule."""
    tensordot = functools.partial(jnp.tensordot, axes=axes)
    return lax.platform_dependent(
        left,
        right,
        cpu=functools.partial(tensordot, precision="default"),
        default=functools.partial(tensordot, precision="highest"),
    )
