"""Race warm paths, equality constraints and host objectives against the tools made for them."""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from sklearn import linear_model
lazy import skglm  # no extra installs it, since its Numba holds NumPy back

import accgraal_jax as ag
from examples.benchmarks import objectives, problems, report
from examples.benchmarks.problems import Problem
from examples.benchmarks.timing import interleaved, timed

ACCURACY = 1e-5  # that a peer must reach, relative to the largest entry of x
Lines = Iterator[list[Any]]


def _error(x: Any, answer: Any) -> float:
    return float(abs(x - answer).max() / abs(answer).max())


def _loosest(solve: Callable[[float], Any], answer: Any) -> tuple[Callable[[], Any], str]:
    """The peer at the loosest tolerance that is accurate enough, or else its last, marked."""
    solve(1.0)  # it may compile
    for tol in 10.0 ** -np.arange(3, 17):
        x, seconds = timed(functools.partial(solve, tol))
        if _error(x, answer) <= ACCURACY or seconds > 3:
            break
    return functools.partial(solve, tol), " ‡" * (_error(x, answer) > ACCURACY)


def _race(ours: Callable[[], Any], peers: list[Callable[[float], Any]]) -> list[str]:
    """Our time, the fastest peer's over that, and each peer's."""
    sol = ours()
    assert np.all(sol.success), sol.message
    calls, marks = zip(*(_loosest(solve, np.asarray(sol.x)) for solve in peers))
    own, *seconds = interleaved(dict(enumerate([ours, *calls]))).values()
    cells = [report.number(time, 1e3) + mark for time, mark in zip(seconds, marks)]
    return [report.number(own, 1e3), report.times(min(seconds) / own), *cells]


def _in_order(model: Any, X: np.ndarray, y: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    return np.array([model.set_params(alpha=a).fit(X, y).coef_.ravel().copy() for a in alphas])


def by_scikit_learn(X: Any, y: Any, alphas: np.ndarray, logistic: bool, tol: float) -> np.ndarray:
    if not logistic:
        return linear_model.lasso_path(X, y, alphas=alphas, tol=tol, max_iter=10**5)[1].T
    model = linear_model.LogisticRegression(
        l1_ratio=1, fit_intercept=False, tol=tol, warm_start=True
    )
    return _in_order(model, X, y, len(y) * alphas)


def by_skglm(X: Any, y: Any, alphas: np.ndarray, logistic: bool, tol: float) -> np.ndarray:
    if not logistic:
        return skglm.Lasso(tol=tol, fit_intercept=False).path(X, y, alphas)[1].T
    model = skglm.SparseLogisticRegression(tol=tol, fit_intercept=False, warm_start=True)
    return _in_order(model, X, y, alphas)


def paths(tiny: bool) -> Lines:
    X, y = problems.table("breast_cancer", True)
    tables = {"breast_cancer 569×30": (X[:, :-1], 2 * y - 1)}
    for rows, columns in [] if tiny else [(2000, 100), (100, 400), (200, 2000)]:
        tables[f"{rows:,}×{columns:,}"] = problems.wide_lasso(rows, columns, 15).args
    for name, (X, y) in tables.items():
        for logistic in (False,) if tiny else (False, True):
            fun, args = objectives.least_squares, (X, y)
            if logistic:
                fun, args = objectives.logistic, (X, np.sign(y), 0.0)
            x0 = np.zeros(X.shape[1])
            alphas = float(abs(jax.grad(fun)(x0, *args)).max()) * np.geomspace(1, 0.01, 100)
            options = dict(in_axes=None, prox=ag.prox.l1(alphas), prox_axes=0)
            ours = functools.partial(ag.path, fun, x0, jax.device_put(args), **options)
            warm, cold = (
                np.sum(s.num_evals + s.num_hvps)
                for s in (ours(), ag.sweep(fun, x0, args, **options))
            )
            data = np.asfortranarray(X), args[1], alphas, logistic
            solvers = (by_scikit_learn,) if tiny else (by_scikit_learn, by_skglm)
            peers = [functools.partial(solve, *data) for solve in solvers]
            title = f"{'logistic' if logistic else 'lasso'} {name}"
            yield [title, f"{warm / cold:.2f}", *_race(ours, peers)]


@dataclass(frozen=True)
class Constrained:
    name: str
    fun: Callable[..., Any]
    args: tuple[Any, ...]
    A: np.ndarray
    b: np.ndarray
    bounds: tuple[float, float]

    @property
    def x0(self) -> np.ndarray:
        return np.full(self.A.shape[1], 1 / self.A.shape[1])

    def solve(self, args: Any) -> ag.Solution:
        return ag.minimize(self.fun, self.x0, args, bounds=self.bounds, equality=(self.A, self.b))

    def by_slsqp(self) -> Callable[[float], np.ndarray]:
        evaluate, args = jax.jit(jax.value_and_grad(self.fun)), jax.device_put(self.args)

        def solve(tol: float) -> np.ndarray:
            return scipy.optimize.minimize(
                lambda x: jax.device_get(evaluate(x, *args)),
                self.x0,
                jac=True,
                method="SLSQP",
                bounds=scipy.optimize.Bounds(*self.bounds),
                constraints=scipy.optimize.LinearConstraint(self.A, self.b, self.b),
                options={"ftol": tol, "maxiter": 2000},
            ).x

        return solve


def portfolio(assets: int) -> Constrained:
    """Mean and variance under a factor model, with a cap on each asset and five sector budgets."""
    rng = np.random.default_rng(assets)
    loadings = 0.1 * rng.normal(size=(assets, 4)) + [0.15, 0, 0, 0]
    risk = loadings @ loadings.T + np.diag(rng.uniform(0.1, 0.4, assets) ** 2)
    sectors, budgets = np.eye(5)[np.arange(assets) % 5].T, np.array([0.3, 0.25, 0.2, 0.15, 0.1])
    args = 10 * risk, rng.normal(0.08, 0.04, assets) * 50 / assets
    name = f"portfolio {assets}"
    return Constrained(name, objectives.quadratic, args, sectors, budgets, (0.0, 3 / assets))


def _negative_entropy(p: Any) -> Any:
    return jnp.sum(p * jnp.log(p))


def maximum_entropy(outcomes: int) -> Constrained:
    """With a given mean and variance."""
    moments = np.linspace(0, 10, outcomes) ** np.arange(3)[:, None]
    name, b = f"maximum entropy {outcomes}", np.array([1, 4, 20.0])
    return Constrained(name, _negative_entropy, (), moments, b, (1e-12, np.inf))


def equalities(tiny: bool) -> Lines:
    for build in (portfolio,) if tiny else (portfolio, maximum_entropy):
        for job in map(build, (20,) if tiny else (50, 100, 400)):
            ours = functools.partial(jax.jit(job.solve), jax.device_put(job.args))
            yield [job.name, *_race(ours, [job.by_slsqp()])]


def host_calls(problem: Problem) -> tuple[int, float, int]:
    """Our calls and error by default, and L-BFGS-B's calls until it first comes within 1e-6."""
    answer = np.ravel(ag.minimize(problem.fun, problem.x0, problem.args, tol=1e-9).x)
    evaluate, args = jax.jit(jax.value_and_grad(problem.fun)), jax.device_put(problem.args)
    errors: list[float] = []

    def fun(x: np.ndarray) -> tuple[Any, Any]:
        errors.append(_error(problem.identified(x), problem.identified(answer)))
        value, grad = evaluate(x.reshape(problem.x0.shape), *args)
        return float(value), np.ravel(grad)

    solve = functools.partial(scipy.optimize.minimize, fun, problem.x0.ravel(), jac=True)
    solve(method="L-BFGS-B", options={"gtol": 0, "ftol": 0, "maxfun": 3000})
    peer_calls = int(np.argmax(np.r_[errors[:-1], 0] <= 1e-6)) + 1
    result = solve(method=ag.scipy_method)
    assert result.success, result.message
    return result.nfev, _error(problem.identified(result.x), problem.identified(answer)), peer_calls


def host(tiny: bool) -> Lines:
    fits = [("huber", "diabetes"), ("logistic", "breast_cancer"), ("poisson", "randhie")]
    fits += [("softmax", "wine"), ("softmax", "digits")]
    cases = [
        problems.fit(*fit, scaled) for scaled in (True, False) for fit in fits[: 1 if tiny else 5]
    ]
    if not tiny:
        cases += [problems.dummies("poisson", 2000, 12, 20, 4), problems.log_sum_exp(100)]
        cases += [problems.correlated("logistic", 300, 3000, 0.5), problems.membrane(40, 10)]
    ratios = {}
    for problem in cases:
        calls, error, peer_calls = host_calls(problem)
        ratios[problem.name] = calls / peer_calls
        yield [problem.name, calls, f"{error:.0e}", f"{peer_calls:,}", f"{calls / peer_calls:.2f}"]
    for title, word in (("All", ""), ("Raw features", "raw")):
        mean = report.geometric_mean(ratio for name, ratio in ratios.items() if word in name)
        yield [f"**{title}**", "", "", "", f"**{mean:.2f}**"]


TABLES = {
    "paths": (paths, ["Path", "Work over `sweep`'s", "Ours", "Ratio", "scikit-learn", "skglm"]),
    "equalities": (equalities, ["Problem", "Ours", "Ratio", "SLSQP"]),
    "host": (host, ["Problem", "Our calls", "Our error", "L-BFGS-B's calls", "Ours over its"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=TABLES)
    parser.add_argument("--tiny", action="store_true", help="for a trial run, which needs no skglm")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    with warnings.catch_warnings(action="ignore"):  # peers at a loose tolerance complain
        for lines, header in map(TABLES.get, options.only):
            print(report.table(header, lines(options.tiny)), flush=True)


if __name__ == "__main__":
    main()
