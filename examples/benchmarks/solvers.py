"""Every solver behind one interface: `solve(x0, args, l1, tol, max_steps) -> (x, evaluations)`.

Ours also return their Hessian products and their success.
"""

import warnings
from collections.abc import Callable
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax import Array, lax
from sklearn import linear_model

import accgraal_jax as ag
from examples.benchmarks import objectives
from examples.benchmarks.problems import Problem

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import jaxopt

Solve = Callable[..., tuple[Any, ...]]
OURS = "accgraal"
SWEEP = "accgraal, sweep"
BY_GRADIENT = "accgraal, gtol"
SCIPY = "SciPy L-BFGS-B"
SCIKIT_LEARN = "scikit-learn"
OPTAX = "optax.lbfgs"
DEFAULTS = OURS, SWEEP
ON_HOST = SWEEP, SCIPY, SCIKIT_LEARN


def ours(problem: Problem, stop: str | None = None, sweep: bool = False) -> Solve:
    """With no option to `stop` by, the limits are ignored."""

    def solve(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, ...]:
        options = {} if stop is None else {stop: tol, "max_steps": max_steps}
        options |= dict(bounds=problem.bounds, prox=None if l1 is None else ag.prox.l1(l1))
        if sweep:
            options |= dict(in_axes=(None, problem.axes), prox_axes=0 if problem.is_path else None)
        sol = (ag.sweep if sweep else ag.minimize)(problem.fun, x0, args, **options)
        return sol.x, sol.num_evals, sol.num_hvps, sol.success

    return solve


def optax_lbfgs(problem: Problem) -> Solve:
    def solve(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
        def fun(x: Array) -> Array:
            return problem.fun(x, *args)

        opt = optax.lbfgs()

        def step(carry: Any) -> Any:
            x, state, evals = carry
            value, grad = state[-1].value, state[-1].grad
            updates, state = opt.update(grad, state, x, value=value, grad=grad, value_fn=fun)
            return (
                optax.apply_updates(x, updates),
                state,
                evals + state[-1].info.num_linesearch_steps,
            )

        def going(carry: Any) -> Array:
            _, state, evals = carry
            return (evals < max_steps) & (optax.tree.norm(state[-1].grad) > tol)

        # Seeding the state spares the branch of `value_and_grad_from_state`, which vmap pays twice.
        value, grad = jax.value_and_grad(fun)(x0)
        state = optax.tree.set(opt.init(x0), value=value, grad=grad)
        x, _, evals = lax.while_loop(going, step, (x0, state, jnp.ones((), int)))
        return x, evals

    return solve


def optimistix_solver(problem: Problem, kind: Any) -> Solve:
    def solve(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
        def fun(x: Array, args: Any) -> tuple[Array, None]:
            return problem.fun(x, *args), None

        # Its own steps and stopping rule, in a loop whose step limit can be traced.
        solver, tags = kind(rtol=tol, atol=tol), frozenset()
        state = solver.init(fun, x0, args, {}, jax.ShapeDtypeStruct((), x0.dtype), None, tags)
        state, static = equinox.partition(state, equinox.is_array)

        def at(carry: Any) -> tuple[Any, ...]:
            return fun, carry[0], args, {}, equinox.combine(carry[1], static), tags

        def step(carry: Any) -> Any:
            x, state, _ = solver.step(*at(carry))
            return x, equinox.filter(state, equinox.is_array), carry[2] + 1

        def going(carry: Any) -> Array:
            return (carry[2] < max_steps) & ~solver.terminate(*at(carry))[0]

        x, _, evals = lax.while_loop(going, step, (x0, state, 0))
        return x, evals

    return solve


def jaxopt_solver(problem: Problem, name: str) -> Solve:
    def solve(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
        def fun(x: Array) -> Array:
            return problem.fun(x, *args)

        options = dict(tol=tol, maxiter=max_steps, implicit_diff=False, unroll=False)
        if name in ("LBFGS", "GradientDescent"):
            x, state = getattr(jaxopt, name)(fun, **options).run(x0)
        elif name == "ProximalGradient":
            x, state = jaxopt.ProximalGradient(fun, jaxopt.prox.prox_lasso, **options).run(x0, l1)
        elif name == "ProjectedGradient":
            solver = jaxopt.ProjectedGradient(fun, jaxopt.projection.projection_box, **options)
            x, state = solver.run(x0, problem.bounds)
        else:
            split = _Split(problem, x0.shape, l1, jnp)
            solver = jaxopt.LBFGSB(lambda z: fun(split.x(z)) + split.penalty(z), **options)
            z, state = solver.run(split.start(x0), split.bounds(x0.dtype))
            x = split.x(z)
        # Its first-order solvers do not count their evaluations, so theirs is a lower bound.
        return x, getattr(state, "num_fun_eval", state.iter_num)

    return solve


class _Split:
    """The flat bound-constrained form of a problem: an L1 penalty splits x into x⁺ - x⁻."""

    def __init__(self, problem: Problem, shape: tuple[int, ...], l1: Any, xp: Any) -> None:
        self.limits, self.shape, self.l1, self.xp = problem.bounds, shape, l1, xp

    def start(self, x0: Any) -> Any:
        return x0.ravel() if self.l1 is None else self.xp.concatenate([x0, 0 * x0])

    def x(self, z: Any) -> Any:
        return z.reshape(self.shape) if self.l1 is None else z[: len(z) // 2] - z[len(z) // 2 :]

    def penalty(self, z: Any) -> Any:
        return 0.0 if self.l1 is None else z.reshape(2, -1).sum(0) @ self.l1

    def bounds(self, dtype: Any) -> Any:
        size = np.prod(self.shape) * (1 if self.l1 is None else 2)
        return tuple(self.xp.full(size, limit, dtype) for limit in self.limits or (0, np.inf))


def scipy_lbfgsb(problem: Problem) -> Solve:
    @jax.jit
    @jax.value_and_grad
    def evaluate(z: Array, args: Any, l1: Any) -> Array:
        split = _Split(problem, problem.x0.shape, l1, jnp)
        return problem.fun(split.x(z), *args) + split.penalty(z)

    def solve(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
        def fun(z: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = evaluate(z.astype(x0.dtype), args, l1)
            return float(value), np.asarray(grad, float)

        split = _Split(problem, x0.shape, l1, np)
        result = scipy.optimize.minimize(
            fun,
            split.start(np.asarray(x0, float)),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(*split.bounds(float)) if problem.penalised else None,
            options=dict(gtol=float(tol), ftol=0, maxfun=int(max_steps), maxiter=int(max_steps)),
        )
        return split.x(result.x), result.nfev

    return solve


def lasso(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
    """Coordinate descent, warm-started along a path. The last column is the intercept's."""
    X, y, l1 = np.asarray(args[0]), np.asarray(args[1]), np.asarray(l1)
    has_intercept = l1.flat[-1] == 0
    if has_intercept:
        means, mean = X[:, :-1].mean(0), y.mean()
        X, y = X[:, :-1] - means, y - mean
    alphas = np.atleast_2d(l1)[::-1, 0]
    with warnings.catch_warnings(action="ignore"):
        _, w, _, sweeps = linear_model.lasso_path(
            X, y, alphas=alphas, tol=float(tol), max_iter=int(max_steps), return_n_iter=True
        )
    w = w.T[::-1]
    return (np.c_[w, mean - w @ means] if has_intercept else w).reshape(l1.shape), np.max(sweeps)


def l1_logistic(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
    """Proximal Newton steps, warm-started along a path."""
    X, signs, l1 = np.asarray(args[0])[:, :-1], np.asarray(args[1]), np.asarray(l1)
    model = linear_model.LogisticRegression(
        l1_ratio=1, tol=float(tol), max_iter=int(max_steps), warm_start=True
    )
    answers, steps = [], []
    with warnings.catch_warnings(action="ignore"):
        for penalty in np.atleast_2d(l1)[::-1, 0]:
            model.set_params(alpha=len(X) * float(penalty)).fit(X, signs)
            answers.append(np.r_[model.coef_[0], model.intercept_])
            steps.append(model.n_iter_[0])
    return np.reshape(answers[::-1], l1.shape), max(steps)


def nonnegative(x0: Array, args: Any, l1: Any, tol: Array, max_steps: Array) -> tuple[Any, Any]:
    model = linear_model.LinearRegression(fit_intercept=False, positive=True)
    return model.fit(*map(np.asarray, args)).coef_, 1


def _over_lanes(problem: Problem, name: str, solve: Solve) -> Solve:
    if not problem.lanes or name in (SWEEP, SCIKIT_LEARN):
        return solve
    if name in ON_HOST:  # a path, one penalty at a time
        return lambda x0, args, l1, *limits: tuple(
            map(np.stack, zip(*(solve(x0, args, w, *limits) for w in l1)))
        )
    return jax.vmap(solve, (None, problem.axes, 0 if problem.is_path else None, None, None))


def lineup(problem: Problem) -> dict[str, Solve]:
    """Ours first, and then the peers that are most often the fastest."""
    solvers = {OURS: ours(problem)}
    if problem.penalised:
        if problem.l1 is not None:
            is_lasso = problem.fun is objectives.least_squares
            solvers[SCIKIT_LEARN] = lasso if is_lasso else l1_logistic
        elif problem.fun is objectives.least_squares:
            solvers[SCIKIT_LEARN] = nonnegative
        solvers[SCIPY] = scipy_lbfgsb(problem)
        for name in ("ProjectedGradient" if problem.l1 is None else "ProximalGradient", "LBFGSB"):
            solvers[f"JAXopt {name}"] = jaxopt_solver(problem, name)
    else:
        if problem.lanes:
            solvers[SWEEP] = ours(problem, sweep=True)
        else:
            solvers[BY_GRADIENT] = ours(problem, "gtol")
        solvers["JAXopt LBFGS"] = jaxopt_solver(problem, "LBFGS")
        solvers[OPTAX] = optax_lbfgs(problem)
        solvers["Optimistix LBFGS"] = optimistix_solver(problem, optimistix.LBFGS)
        if problem.x0.size <= 1000:
            solvers["Optimistix BFGS"] = optimistix_solver(problem, optimistix.BFGS)
        solvers["JAXopt accelerated GD"] = jaxopt_solver(problem, "GradientDescent")
        if not problem.lanes:
            solvers[SCIPY] = scipy_lbfgsb(problem)
    return {name: _over_lanes(problem, name, solve) for name, solve in solvers.items()}
