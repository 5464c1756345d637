"""A custom method for `scipy.optimize.minimize`: our compiled step, in a loop on the host."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
lazy from scipy.optimize import OptimizeResult, OptimizeWarning

from accgraal_jax._src.readout import info
from accgraal_jax._src.states import TransformState
from accgraal_jax._src.termination.status import Status
from accgraal_jax._src.transform import accgraal

Bounds = tuple[np.ndarray, np.ndarray]
_PATIENCE = 100  # steps with no fall in the value or the gradient: both kinds of step get a turn
_RUNAWAY = 1e100
_STOPPED = 99  # SciPy's status for it

_MESSAGES: dict[int, str] = {
    Status.SUCCESS: (
        "The error in x, as estimated from the quasi-Newton step, fell to tol. The estimate is not "
        "checked against the Hessian, so it can miss a direction of very weak curvature."
    ),
    Status.SMALL_GRADIENT: Status.SMALL_GRADIENT.message,
    Status.MAX_STEPS: "Out of steps. Raise maxiter.",
    Status.STALLED: (
        "Progress stopped before the estimated error fell to tol. Check that jac is exact and that "
        "f is smooth, or loosen tol."
    ),
    Status.BAD_START: Status.BAD_START.message,
    Status.NO_MINIMISER: Status.NO_MINIMISER.message,
    _STOPPED: "The callback raised StopIteration.",
}


def scipy_method(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    jac: Callable[..., Any] | None = None,
    hess: Any = None,
    hessp: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    tol: float | None = None,
    gtol: float | None = None,
    maxiter: int | None = None,
    disp: bool = False,
    **unknown: Any,
) -> Any:
    """Pass this as `method=` to `scipy.optimize.minimize`, for an objective that is not JAX.

    It runs `accgraal(metric="auto")` in float64, with one call of `fun` and `jac` a step, and stops
    when `info(state).error` falls to `tol`. Unlike `minimize`, it does not check that estimate.

    Args:
        fun: As for SciPy, like `x0` and `args`. It is never called outside the bounds.
        jac: The gradient. Without it, central differences cost two calls for each unknown.
        hess: Ignored, like `hessp`.
        bounds: A `scipy.optimize.Bounds`, or a `(low, high)` pair for each unknown.
        constraints: Refused. For equalities, use `minimize`.
        callback: Called after each step with the best x, or with an `OptimizeResult` if its one
            parameter is named `intermediate_result`. It may raise `StopIteration`.
        tol: The relative accuracy wanted in x. Default 1e-6, or none if `gtol` is given.
        gtol: In `options`. Stop when the gradient's 2-norm falls to this.
        maxiter: In `options`. The most steps. Default 15,000.
        disp: In `options`. Whether to print the final message.

    Returns:
        An `OptimizeResult`, with the estimated `error`. Its `status` is 0 after any success, 99 if
        the callback stopped the run, and otherwise a `Status` value.

    Examples:
        >>> import numpy as np, scipy.optimize, accgraal_jax as ag
        >>> fun = lambda x: (np.sum(np.cosh(x - 3)), np.sinh(x - 3))
        >>> result = scipy.optimize.minimize(fun, [0, 1], jac=True, method=ag.scipy_method)
        >>> print(result.success, result.x.round(4))
        True [3. 3.]
    """
    if constraints:
        raise ValueError("scipy_method takes no constraints. ag.minimize takes equality=(A, b).")
    if unknown:
        warnings.warn(f"Unknown solver options: {', '.join(unknown)}", OptimizeWarning, 3)
    tol = 1e-6 if tol is None and gtol is None else tol
    for name, limit in dict(tol=tol, gtol=gtol, maxiter=maxiter).items():
        if limit is not None and not limit >= 0:
            raise ValueError(f"{name} must be zero or more, got {limit!r}.")
    x = np.array(x0, float).ravel()
    limits = None if bounds is None else _as_limits(bounds, x.size)
    x = x if limits is None else np.clip(x, *limits)
    objective, start_size = _Objective(fun, jac, args, limits), abs(x).sum()
    with jax.enable_x64():
        state = _init(x, limits)

    lowest, idle, steps = np.full(2, np.inf), 0, 0
    code: int | None = None
    while code is None:
        value, grad = objective(x)
        with jax.enable_x64():  # not around the objective, which may be JAX too
            state, *seen = _step(state, x, value, grad, limits)
        x, best, record, progress = jax.device_get(seen)
        result = OptimizeResult(x=np.array(best.x), fun=float(best.value), nit=steps)
        now, size = np.array([best.value, record]), abs(best.x).sum()
        lowest, idle = np.minimum(lowest, now), 0 if np.any(now < lowest) else idle + 1
        if progress.num_steps == 0:
            code, result.fun = Status.BAD_START, value
        elif steps and callback is not None and _stops(callback, result):
            code = _STOPPED
        elif tol is not None and _is_close(progress.error, size, start_size, tol):
            code = Status.SUCCESS
        elif gtol is not None and progress.grad_norm <= gtol:
            code = Status.SMALL_GRADIENT
        elif size > _RUNAWAY * max(1, start_size):
            code = Status.NO_MINIMISER
        elif idle >= _PATIENCE:
            code = Status.STALLED
        elif steps >= (15_000 if maxiter is None else maxiter):
            code = Status.MAX_STEPS
        steps += 1

    success = code <= Status.SMALL_GRADIENT
    result.update(success=success, status=0 if success else int(code), message=_MESSAGES[code])
    result.update(jac=np.array(best.grad), error=float(progress.error))
    result.update(nfev=objective.calls, njev=steps)
    if disp:
        print(result.message)
    return result


@jax.jit
def _init(x: Any, bounds: Bounds | None) -> Any:
    return accgraal(metric="auto", bounds=bounds).init(x)


@jax.jit
def _step(state: TransformState, x: Any, value: Any, grad: Any, bounds: Bounds | None) -> Any:
    new: Any
    updates, new = accgraal(metric="auto", bounds=bounds).update(grad, state, x, value=value)
    method = new.method
    return new, optax.apply_updates(x, updates), method.best, method.safeguard.record, info(new)


def _is_close(error: float, size: float, start_size: float, tol: float) -> bool:
    """No error is small relative to a minimiser at zero, so there the start gives the scale."""
    return error <= tol or (size > 0 and (1 + error) * size <= tol**2 * start_size)


def _stops(callback: Callable[..., Any], result: Any) -> bool:
    try:
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=result)
        else:
            callback(result.x.copy())
    except StopIteration:
        return True
    return False


def _as_limits(bounds: Any, size: int) -> Bounds:
    try:
        if hasattr(bounds, "lb"):
            sides = bounds.lb, bounds.ub
        else:
            pairs = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in bounds]
            sides = tuple(zip(*pairs))
        lower, upper = (np.broadcast_to(np.asarray(side, float), size) for side in sides)
    except TypeError, ValueError:
        raise ValueError(f"bounds must give a (low, high) for each of {size} unknowns.") from None
    if not np.all(lower <= upper):
        raise ValueError("A lower bound is above its upper bound, or is NaN.")
    return lower, upper


class _Objective:
    """The value and gradient, with a count of the calls of `fun`."""

    def __init__(self, fun: Callable[..., Any], jac: Any, args: Any, limits: Bounds | None) -> None:
        self._fun, self._jac, self._args, self.calls = fun, jac, args, 0
        self._limits = limits or (-np.inf, np.inf)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value = self._value(x)
        grad = self._differences(x) if self._jac is None else self._jac(x.copy(), *self._args)
        if np.size(grad) != x.size:
            raise ValueError(f"The gradient has shape {np.shape(grad)}, but x has {x.shape}.")
        return value, np.array(grad, float).ravel()

    def _value(self, x: np.ndarray) -> float:
        self.calls += 1
        value = self._fun(x.copy(), *self._args)
        if isinstance(value, tuple) or np.size(value) != 1:
            raise ValueError("fun must return one number, or with jac=True (value, gradient).")
        return float(np.asarray(value).item())

    def _differences(self, x: np.ndarray) -> np.ndarray:
        h = np.finfo(float).eps ** (1 / 3) * np.maximum(1, abs(x))
        behind, ahead = np.clip(x - h, *self._limits), np.clip(x + h, *self._limits)

        def slope(i: int) -> float:
            low, high = (np.where(np.arange(x.size) == i, end, x) for end in (behind, ahead))
            width = ahead[i] - behind[i]
            return (self._value(high) - self._value(low)) / width if width else 0.0

        return np.array([slope(i) for i in range(x.size)])
