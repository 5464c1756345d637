"""What a benchmark problem is, and builders for each kind. `suite` lists the problems."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import statsmodels.api as sm
from scipy import ndimage, spatial, special
from sklearn import datasets

from examples.benchmarks import objectives as f

Rng = np.random.Generator


@dataclass(frozen=True)
class Problem:
    name: str
    fun: Callable[..., Any]
    x0: np.ndarray
    args: tuple[Any, ...]
    axes: tuple[int | None, ...] | None = None  # of `args`, for a batch
    l1: Any = None  # per-entry weights; a path has a leading axis
    bounds: tuple[float, float] | None = None
    identified: Callable[[np.ndarray], np.ndarray] = np.asarray  # what all minimisers share

    @property
    def is_path(self) -> bool:
        return np.ndim(self.l1) > self.x0.ndim

    @property
    def lanes(self) -> int | None:
        if self.is_path:
            return len(self.l1)
        return self.axes and next(len(a) for a, axis in zip(self.args, self.axes) if axis == 0)

    @property
    def penalised(self) -> bool:
        return self.l1 is not None or self.bounds is not None

    @property
    def group(self) -> str:
        if self.penalised:
            return "penalised"
        return "batch" if self.lanes else "small" if self.x0.size <= 200 else "large"


@functools.cache
def table(name: str, standardised: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Features, with a last column of ones, and the response."""
    if name == "diabetes":
        X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    elif hasattr(datasets, f"load_{name}"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    else:
        data = getattr(sm.datasets, name).load_pandas()
        X, y = data.exog.to_numpy(float), data.endog.to_numpy(float)
    if standardised:
        X = (X - X.mean(0)) / np.where(X.std(0) > 0, X.std(0), 1)
    return np.c_[X, np.ones(len(X))], y.astype(float)


def photograph(side: int, name: str = "china") -> np.ndarray:
    grey = datasets.load_sample_image(f"{name}.jpg")[:, :427].mean(axis=2) / 255
    return ndimage.zoom(grey, side / 427, order=1)


def _signs(y: np.ndarray) -> np.ndarray:
    return np.where(y > y.min(), 1.0, -1.0)


def _glm(model: str, title: str, X: np.ndarray, y: np.ndarray, **fields: Any) -> Problem:
    x0 = np.zeros(X.shape[1])
    if model == "logistic":
        args = X, _signs(y), 1 / len(y)
    elif model == "softmax":
        labels = np.eye(int(y.max()) + 1)[y.astype(int)]
        x0, args = np.zeros((X.shape[1], labels.shape[1])), (X, labels, 1 / len(y))
    else:
        args = X, y, {"poisson": 1.0, "huber": y.std() / 2, "ridge": 10 / len(y)}[model]
    return Problem(f"{model} {title}", getattr(f, model), x0, args, **fields)


def _response(rng: Rng, model: str, X: np.ndarray) -> np.ndarray:
    scores = X @ rng.normal(size=(X.shape[1], 8 if model == "softmax" else 1))
    scores = (scores - scores.mean()) / scores.std()
    if model == "softmax":
        return np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    if model == "poisson":
        return 1.0 * rng.poisson(np.exp(1 + scores[:, 0] / 2))
    noisy = 2 * scores[:, 0] + rng.logistic(size=len(X))
    return np.sign(noisy) if model == "logistic" else noisy


def fit(model: str, name: str, standardised: bool) -> Problem:
    title = f"{name} {'standardised' if standardised else 'raw'}"
    return _glm(model, title, *table(name, standardised))


def libsvm(path: Path) -> Problem:
    X, y = datasets.load_svmlight_file(str(path))
    return _glm("logistic", path.name, X.toarray(), y)


def correlated(model: str, rows: int, columns: int, correlation: float) -> Problem:
    """Features of equal scale, each correlated with the next."""
    rng = np.random.default_rng(rows + columns)
    lags = abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    X = rng.normal(size=(rows, columns)) @ np.linalg.cholesky(correlation**lags).T
    title = f"{rows:,}×{columns:,}, correlation {correlation}"
    return _glm(model, title, X, _response(rng, model, X))


def dummies(model: str, rows: int, *levels: int) -> Problem:
    """Every level of each factor, beside an intercept, so that the Hessian is singular."""
    rng = np.random.default_rng(rows)
    factors = (np.eye(count)[rng.integers(count, size=rows)] for count in levels)
    X = np.hstack([np.ones((rows, 1)), rng.normal(size=(rows, 3)), *factors])
    y, onto_rows = _response(rng, model, X), np.linalg.pinv(X, 1e-10) @ X
    return _glm(model, f"dummies {rows:,}×{X.shape[1]}", X, y, identified=lambda w: w @ onto_rows)


def text(documents: int, vocabulary: int, length: int) -> Problem:
    """Words by Zipf's law, weighted by their inverse frequency."""
    rng = np.random.default_rng(vocabulary)
    frequency = 1 / np.arange(1, vocabulary + 1)
    words = rng.choice(vocabulary, (documents, length), p=frequency / frequency.sum())
    weights = 1 - np.log(frequency[words])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    scores = np.sum(weights * 3 * rng.normal(size=vocabulary)[words], axis=1)
    signs = np.where(rng.random(documents) < special.expit(scores), 1.0, -1.0)
    args = words.astype(np.int32), weights, signs, 1 / documents
    return Problem(f"text {documents:,}×{vocabulary:,}", f.text, np.zeros(vocabulary), args)


def kernel(name: str, rows: int) -> Problem:
    """A Laplace kernel on the first distinct rows of a shuffled table."""
    X, y = table(name, True)
    distinct = np.unique(X, axis=0, return_index=True)[1]
    chosen = np.random.default_rng(rows).permutation(distinct)[:rows]
    distances = spatial.distance.cdist(X[chosen], X[chosen])
    signs = np.where(y[chosen] >= np.mean(y), 1.0, -1.0)
    args = np.exp(-3 * distances / np.median(distances)), signs, 1 / rows
    return Problem(f"kernel {name} {rows}", f.kernel_logistic, np.zeros(rows), args)


def quadratic(n: int, condition: float) -> Problem:
    rng = np.random.default_rng(n)
    Q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    A = (Q * np.geomspace(1 / condition, 1, n)) @ Q.T
    return Problem(f"quadratic {n}", f.quadratic, np.zeros(n), (A, A @ rng.normal(size=n)))


def log_sum_exp(n: int) -> Problem:
    rng = np.random.default_rng(n)
    args = rng.normal(size=(5 * n, n)), rng.normal(size=5 * n), 0.3
    return Problem(f"log-sum-exp {n}", f.log_sum_exp, np.zeros(n), args)


def transport(n: int, entropy: float = 0.01, lanes: int | None = None) -> Problem:
    rng, batch = np.random.default_rng(n), (lanes,) if lanes else ()
    cost = np.sum((rng.random((*batch, n, 1, 2)) - rng.random((*batch, 1, n, 2)) ** 2) ** 2, -1)
    return Problem(
        f"transport {n}" + (f", {lanes} costs" if lanes else ""),
        f.transport,
        np.zeros(n),
        (cost, *rng.dirichlet(np.full(n, 5.0), 2), entropy),
        axes=(0, None, None, None) if lanes else None,
        identified=lambda v: v - v.mean(axis=-1, keepdims=True),
    )


def restoration(side: int, missing: float, picture: str = "china") -> Problem:
    rng = np.random.default_rng(side)
    mask = 1.0 * (rng.random((side, side)) >= missing)
    observed = mask * (photograph(side, picture) + 0.1 * rng.normal(size=mask.shape))
    name = f"{'inpainting' if missing else 'denoising'} {side}×{side}"
    return Problem(name, f.restoration, observed, (observed, mask, 0.08))


def deblurring(side: int, width: float, picture: str) -> Problem:
    blur = ndimage.gaussian_filter1d(np.eye(side), width, axis=0)
    noise = 0.01 * np.random.default_rng(side).normal(size=(side, side))
    observed = blur @ photograph(side, picture) @ blur.T + noise
    return Problem(f"deblurring {side}×{side}", f.deblurring, observed, (observed, blur, 0.002))


def membrane(side: int, stiffening: float) -> Problem:
    load = 30 * np.random.default_rng(side).exponential(size=(side, side)) / side**2
    args = load, stiffening / side**2
    return Problem(f"membrane {side}×{side}", f.membrane, np.zeros((side, side)), args)


def over_penalties(problem: Problem, lanes: int) -> Problem:
    args, name = (*problem.args[:2], np.geomspace(1e-4, 1, lanes)), f", {lanes} penalties"
    return Problem(problem.name + name, problem.fun, problem.x0, args, (None, None, 0))


def over_responses(model: str, name: str, lanes: int) -> Problem:
    """Many responses on one design."""
    X, rng = table(name, True)[0], np.random.default_rng(lanes)
    responses = np.stack([_response(rng, model, X) for _ in range(lanes)])
    one = _glm(model, f"{name}, {lanes:,} responses", X, responses[0])
    return Problem(one.name, one.fun, one.x0, (X, responses, one.args[2]), (None, 0, None))


def bootstraps(name: str, lanes: int) -> Problem:
    X, y = (column[::10] for column in table(name))
    weights = np.random.default_rng(0).poisson(1.0, (lanes, len(y))).astype(float)
    title = f"poisson {name} raw, {lanes} bootstraps"
    return Problem(title, f.poisson, np.zeros(X.shape[1]), (X, y, weights), (None, None, 0))


def small_fits(model: str, lanes: int, rows: int, columns: int = 5) -> Problem:
    """Many small regressions, each with its own data and its own feature scales."""
    rng = np.random.default_rng(lanes)
    X = rng.normal(size=(lanes, rows, columns)) * np.exp(rng.normal(size=(lanes, 1, columns)) / 2)
    scores = np.einsum("lrn,ln->lr", X, rng.normal(size=(lanes, columns)))
    noisy = scores + rng.logistic(size=scores.shape)
    if model == "poisson":
        args = X, 1.0 * rng.poisson(np.exp(1 + scores / scores.std(1, keepdims=True) / 2)), 1.0
    else:
        args = (X, np.sign(noisy), 0.01) if model == "logistic" else (X, noisy, 2.0)
    name = f"{model}, {lanes:,} small fits"
    return Problem(name, getattr(f, model), np.zeros(columns), args, (0, 0, None))


def sparse(model: str, name: str, standardised: bool, fractions: Any) -> Problem:
    """An L1 fit with a free intercept, at fractions of the penalty that zeroes everything."""
    X, y = table(name, standardised)
    fun, args = (
        (f.logistic, (X, _signs(y), 0.0)) if model == "logistic" else (f.least_squares, (X, y))
    )
    response = _signs(y) / 2 if model == "logistic" else y
    largest = np.abs(X.T @ (response - response.mean())).max() / len(y)
    l1 = np.multiply.outer(fractions, largest * np.r_[np.ones(X.shape[1] - 1), 0])
    title = f"L1 {model} {name} {'standardised' if standardised else 'raw'}"
    title += f", {len(fractions)} penalties" if np.ndim(fractions) else ""
    return Problem(title, fun, np.zeros(X.shape[1]), args, l1=l1)


def wide_lasso(rows: int, columns: int, support: int) -> Problem:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) / 2
    y = X[:, :support] @ rng.normal(size=support) + rng.normal(size=rows)
    l1 = np.full(columns, 0.02 * np.abs(X.T @ y).max() / rows)
    name = f"L1 squares {rows}×{columns}"
    return Problem(name, f.least_squares, np.zeros(columns), (X, y), l1=l1)


def nonnegative(name: str) -> Problem:
    X, y = table(name)
    title = f"nonnegative squares {name} raw"
    return Problem(title, f.least_squares, np.zeros(X.shape[1]), (X, y), bounds=(0.0, np.inf))


def bounded(problem: Problem, lower: float, upper: float) -> Problem:
    x0, name = np.clip(problem.x0, lower, upper), f"bounded {problem.name}"
    return Problem(name, problem.fun, x0, problem.args, bounds=(lower, upper))
