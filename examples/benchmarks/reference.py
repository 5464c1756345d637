"""Judge a solution by Newton's method in float64, which shares no code with the package."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import accgraal_jax as ag
from examples.benchmarks.everyday import Model

TOL = {"float64": 1e-6, "float32": 3e-4}
FLAT = {"float32": 1e6, "float64": 1e14}  # condition numbers that may pass for singular
OUTCOMES = "right", "unresolvable", "failed", "false"


class Iterate(NamedTuple):
    x: np.ndarray
    step: np.ndarray
    decrement: float
    diagonal: np.ndarray
    condition: float  # of the directions that are not flat


@functools.cache
def _derivatives(fun: Callable[..., Any], shape: tuple[int, ...]) -> tuple[Any, Any]:
    def flat(x: Any, args: Any) -> Any:
        return fun(x.reshape(shape), *args)

    return jax.jit(jax.value_and_grad(flat)), jax.jit(jax.hessian(flat))


def newton(model: Model, x: np.ndarray, iterations: int) -> Iterator[Iterate]:
    """An active-set method that takes the shortest step, and follows a flat slope to a bound."""
    evaluate, hessian = _derivatives(model.fun, model.x0.shape)
    args = jax.device_put([a.astype(float) if a.dtype.kind == "f" else a for a in model.args])
    l1 = np.zeros(x.size) if model.l1 is None else model.l1.ravel().astype(float)
    lower, upper = np.asarray(model.bounds or (-np.inf, np.inf), model.x0.dtype).astype(float)
    for _ in range(iterations):
        (f, g), H = map(np.asarray, evaluate(x, args)), np.asarray(hessian(x, args))
        side = np.where(x == 0, -np.sign(g) * (abs(g) > l1 * (1 + 1e-12)), np.sign(x))
        low = np.where((l1 > 0) & (side >= 0), max(lower, 0), lower)
        high = np.where((l1 > 0) & (side <= 0), min(upper, 0), upper)
        slope, D = g + l1 * side, np.diag(H)
        u = 1 / np.sqrt(np.where(1e-20 * D.max() < D, D, D.max() or 1))
        free = ~((x <= low) & (slope >= 0) | (x >= high) & (slope <= 0))
        while True:
            curvatures, V = np.linalg.eigh((u[:, None] * H * u)[np.ix_(free, free)])
            pull, flat = V.T @ (u * slope)[free], curvatures < 1e-13 * curvatures.max(initial=1)
            noise = 1e-12 * np.linalg.norm(x / u) if model.l1 is not None else np.inf
            # Rounding the data to float32 can itself tilt a flat direction.
            pull[flat & (abs(pull) < noise * (1e5 if model.x0.dtype == np.float32 else 1))] = 0
            step = np.zeros_like(x)
            step[free] = -u[free] * (V @ (pull / np.where(flat, 1e-10, curvatures)))
            blocked = (x <= low) & (step < 0) | (x >= high) & (step > 0)
            if not blocked.any():
                break
            free &= ~blocked
        condition = curvatures.max(initial=1) / curvatures[~flat].min(initial=1)
        yield Iterate(x, step, -slope @ step, D, condition)
        with np.errstate(all="ignore"):
            room = np.where(step == 0, np.inf, (np.where(step > 0, high, low) - x) / step)
        for t in min(1, room.min()) * 0.5 ** np.arange(60):
            trial = np.where(room <= t, np.where(step > 0, high, low), x + t * step)
            if evaluate(trial, args)[0] + l1 @ abs(trial) <= f + l1 @ abs(x) + 1e-14 * abs(f):
                break
        x = trial


def has_minimiser(model: Model) -> bool:
    """Down a tail Newton's steps stay long, in the scores, while their gain vanishes."""
    if not model.may_separate:
        return True
    end = next(it for it in newton(model, np.zeros(model.x0.size), 200) if it.decrement < 1e-9)
    return bool(np.abs(model.args[0] @ end.step.reshape(model.x0.shape)).max() < 0.1)


def error_of(model: Model, x: np.ndarray) -> tuple[float, float]:
    """How far Newton's method moves x, in the terms of `tol`, and the worst condition it meets."""
    x, condition = np.asarray(x, float).ravel(), 1.0
    for end in newton(model, x, 100):
        condition = max(condition, end.condition)
        u = 1 / np.sqrt(np.maximum(end.diagonal, 1e-300))
        scale = abs(end.x) + np.minimum(abs(end.x).max(), u * abs(end.x / u).max()) + 1e-300
        if np.max(abs(end.step) / scale) < TOL[model.x0.dtype.name] / 30:
            break
    return float(np.max(abs(end.x - x) / scale)), condition


def judge(model: Model, sol: ag.Solution) -> tuple[str, float]:
    """One of the `OUTCOMES`, with the error."""
    with jax.enable_x64():
        if not has_minimiser(model):
            right = sol.status == ag.Status.NO_MINIMISER
            return "right" if right else "false" if sol.success else "failed", np.inf
        error, condition = error_of(model, sol.x)
    dtype = model.x0.dtype.name
    if sol.success and error <= 10 * TOL[dtype]:
        return "right", error
    stalled_by_rounding = condition * np.finfo(dtype).eps > TOL[dtype] and error > TOL[dtype]
    if sol.status == ag.Status.STALLED and stalled_by_rounding:
        return "unresolvable", error
    if sol.success and not sol.unique and condition > FLAT[dtype]:
        return "unresolvable", error
    return "false" if sol.success or sol.status == ag.Status.NO_MINIMISER else "failed", error
