"""The uncertainty of a maximum-likelihood estimate, from the Hessian."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.newton import cancellation, hessian
from accgraal_jax._src.newton.inversion import invert_where_identified
from accgraal_jax._src.precision import times
from accgraal_jax._src.solver import arguments, run
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.termination.constants import eps
from accgraal_jax._src.vectors import ravel

MOST_UNKNOWNS = 2048


def covariance(fun: Callable[..., Any], x: Any, args: Any = (), *, has_aux: bool = False) -> Array:
    """The covariance of the estimate x: the inverse of the observed information, ∇²fun(x)⁻¹.

    Args:
        fun: A negative log-likelihood, summed over the data. For a mean, divide the result by
            the number of rows.
        x: Its minimiser, such as `sol.x`, with at most 2,048 unknowns.
        args: Further arguments of `fun`, in any form that `minimize` takes.
        has_aux: Whether `fun` returns auxiliary output.

    Returns:
        A matrix over x's unknowns, in the order of `jax.flatten_util.ravel_pytree`. The row and
        column of an entry are NaN if the data do not identify it, to the dtype's precision.

    References:
        Efron and Hinkley, "Assessing the Accuracy of the Maximum Likelihood Estimator: Observed
        versus Expected Fisher Information", 1978.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> nll = lambda mean, y: jnp.sum((y - mean) ** 2) / 2
        >>> print(ag.covariance(nll, 2.5, ([1, 2, 3, 4],)))
        [[0.25]]
    """
    return arguments.run_compiled(_covariance, None, _traced(fun, x, args, has_aux))


def standard_errors(
    fun: Callable[..., Any], x: Any, args: Any = (), *, has_aux: bool = False
) -> Any:
    """The square roots of the diagonal of `covariance`, which takes the same arguments.

    Returns:
        A pytree like x, with NaN for an entry that the data do not identify.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> nll = lambda p, y: jnp.sum((y - p["mean"]) ** 2) / 2
        >>> errors = ag.standard_errors(nll, {"mean": 2.5, "unused": 0}, ([1, 2, 3, 4],))
        >>> print(errors["mean"], errors["unused"])
        0.5 nan
    """
    return arguments.run_compiled(_standard_errors, None, _traced(fun, x, args, has_aux))


def _traced(fun: Callable[..., Any], x: Any, args: Any, has_aux: bool) -> Call:
    call = arguments.tidy(Settings(has_aux), Call(x, args, max_steps=0))
    layout = Layout(call.x0, "x")
    layout.require_real("covariances")
    if layout.size > MOST_UNKNOWNS:
        raise ValueError(
            f"A covariance is limited to {MOST_UNKNOWNS:,} unknowns, got {layout.size:,}."
        )
    return arguments.traced(fun, has_aux, call)


def _covariance(_: None, call: Call) -> Array:
    problem = run.pose(call)
    point, H = problem.expand(problem.x0)
    x, unravel = ravel_pytree(problem.x0)

    def in_basis(T: Array) -> Array:
        def product(v: Array) -> Array:
            return times(T, ravel(H(unravel(times(v, T)))))

        return hessian.matrix(product, x, problem.work.entrywise)

    precision = eps(x.dtype) ** (1 if problem.has_hessian else 2 / 3)
    cancelled = cancellation.evaluate(problem, problem.x0)[1]
    flatten = cancelled._replace(terms=ravel(cancelled.terms)).flatten
    inverse = invert_where_identified(in_basis, flatten, x, precision)
    return jnp.where(jnp.isfinite(point.value), inverse, jnp.nan)


def _standard_errors(_: None, call: Call) -> Any:
    layout, errors = Layout(call.x0, "x"), jnp.sqrt(jnp.diagonal(_covariance(None, call)))
    return layout.unpack(ravel_pytree(layout.pack(call.x0))[1](errors), cast=True)
