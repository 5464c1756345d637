"""The solver: one call, one compiled loop."""

from collections.abc import Callable
from typing import Any

from accgraal_jax._src.control import is_eager, known
from accgraal_jax._src.inputs import binding
from accgraal_jax._src.inputs.layout import Layout
from accgraal_jax._src.solver import arguments, run, watched
from accgraal_jax._src.solver.arguments import Call, Settings
from accgraal_jax._src.solver.conclusion import conclude_whole
from accgraal_jax._src.solver.solution import HISTORY_LIMIT, Solution
from accgraal_jax._src.states import SolverState


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    has_aux: bool = False,
    tol: Any = None,
    gtol: Any = None,
    max_steps: Any = 10_000,
    variant: str = "one_call",
    metric: str | None = "auto",
    memory: int | None = None,
    bounds: Any = None,
    prox: Any = None,
    equality: Any = None,
    state: SolverState | None = None,
    history: bool = False,
    progress: bool = False,
) -> Solution:
    """Minimise a convex `fun(x, *args)`, plus an optional penalty, from x0.

    With f as `fun` and h as `prox`, it solves

        minimise f(x) + h(x)   subject to   lower ≤ x ≤ upper,  A @ ravel(x) = b

    By default most steps are quasi-Newton steps, and Accelerated GRAAL takes over when they make
    too little progress. With `metric=None` every step is Accelerated GRAAL's.

    It works under `jax.jit`, `jax.vmap` and `jax.grad`. Each call traces `fun` afresh, and compiles
    only if its operations or shapes are new. A run that fails does not raise: check `sol.success`.

    Args:
        fun: Returns a scalar, or `(scalar, aux)` with `has_aux=True`.
        x0: Any pytree. Its floating-point leaves are the unknowns.
        args: Further arguments of `fun`.
        has_aux: Whether `fun` returns auxiliary output.
        tol: The relative accuracy wanted in x. Default 1e-6 in float64, 3e-4 in float32.
            Above 0.01 it counts as 0.01.
        gtol: Stop when the gradient's 2-norm falls to this. Without `tol`, x is not checked.
        max_steps: The most steps for this call.
        variant: `"one_call"`, or `"paper"` for Algorithm 1 of Borodich and Kovalev (2026).
        metric: `"auto"`, `"dense"`, `"limited_memory"`, `"diagonal"` or None.
        memory: The pairs that the limited-memory metric keeps. By default 1 to 64, by the
            objective's cost.
        bounds: `(lower, upper)`. Each is None, a scalar, an array or a pytree prefix of x0.
        prox: A penalty from `accgraal_jax.prox`, or a projection such as those of
            `optax.projections`.
        equality: `(A, b)`, for A @ ravel(x) = b, where x's unknowns are ravelled as by
            `jax.flatten_util.ravel_pytree`. It combines with bounds, `l1` and `elastic_net`.
        state: `sol.state` from an earlier call, to continue from. x0 then gives only the
            structure and scale. The objective may have changed.
        history: Whether to record each step in `sol.history`.
        progress: Whether to show a tqdm bar. An eager call can then be stopped with Ctrl-C.

    Returns:
        A `Solution`.

    References:
        Borodich and Kovalev, "Nesterov Finds GRAAL: Optimal and Adaptive Gradient Method for
        Convex Optimization", ICLR 2026, arXiv 2507.09823.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> sol = ag.minimize(lambda x, c: jnp.sum(jnp.cosh(x - c)), [0, 0], args=([1, 2],))
        >>> print(sol.success, *(f"{x:.2f}" for x in sol.x))
        True 1.00 2.00
    """
    settings = Settings(has_aux, variant, metric, memory)
    call = Call(x0, args, bounds, prox, equality, tol, gtol, max_steps, state)
    call = arguments.tidy(settings, call)
    if bounds is not None:
        binding.check_bounds(bounds, call.bounds, Layout(call.x0, "x0"))
    if history and not (known(max_steps) and max_steps <= HISTORY_LIMIT):
        raise ValueError(
            f"history=True allocates max_steps entries, so max_steps must be a plain number of "
            f"at most {HISTORY_LIMIT:,}. Got {max_steps}."
        )
    options = settings, int(max_steps) if history else None, progress
    call = arguments.traced(fun, has_aux, call)
    if progress and is_eager(call):
        return watched.minimize(options[:2], call)
    return arguments.run_compiled(_minimize, options, call)


def _minimize(options: tuple[Settings, int | None, bool], call: Call) -> Solution:
    settings, history_steps, progress = options
    return conclude_whole(settings, call, run.solve(settings, call, history_steps, progress))
