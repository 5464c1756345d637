"""The benchmark problems. Those marked `held_out` were not used in tuning."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import statsmodels.api as sm
from scipy import ndimage
from sklearn import datasets

from examples.benchmarks import objectives as f


@dataclass(frozen=True)
class Problem:
    name: str
    fun: Callable[..., Any]
    x0: np.ndarray
    args: tuple[Any, ...]
    held_out: bool = False
    axes: tuple[int | None, ...] | None = None  # of `args`, for a batch
    l1: Any = None  # per-entry weights; a path has a leading axis
    bounds: tuple[float, float] | None = None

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
            return "path" if self.lanes else "penalised"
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


def photograph(side: int) -> np.ndarray:
    grey = datasets.load_sample_image("china.jpg")[:, :427].mean(axis=2) / 255
    return ndimage.zoom(grey, side / 427, order=1)


def _signs(y: np.ndarray) -> np.ndarray:
    return np.where(y > y.min(), 1.0, -1.0)


def fit(model: str, name: str, standardised: bool, held_out: bool = False) -> Problem:
    X, y = table(name, standardised)
    x0 = np.zeros(X.shape[1])
    if model == "logistic":
        args = X, _signs(y), 1 / len(y)
    elif model == "softmax":
        labels = np.eye(int(y.max()) + 1)[y.astype(int)]
        x0, args = np.zeros((X.shape[1], labels.shape[1])), (X, labels, 1 / len(y))
    else:
        args = X, y, 1.0 if model == "poisson" else y.std() / 2
    title = f"{model} {name} {'standardised' if standardised else 'raw'}"
    return Problem(title, getattr(f, model), x0, args, held_out)


def _quadratic(n: int, condition: float, held_out: bool) -> Problem:
    rng = np.random.default_rng(n)
    Q = np.linalg.qr(rng.normal(size=(n, n)))[0]
    A = (Q * np.geomspace(1 / condition, 1, n)) @ Q.T
    return Problem(
        f"quadratic {n}", f.quadratic, np.zeros(n), (A, A @ rng.normal(size=n)), held_out
    )


def _log_sum_exp(n: int, held_out: bool) -> Problem:
    rng = np.random.default_rng(n)
    args = rng.normal(size=(5 * n, n)), rng.normal(size=5 * n), 0.3
    return Problem(f"log-sum-exp {n}", f.log_sum_exp, np.zeros(n), args, held_out)


def _transport(n: int, held_out: bool) -> Problem:
    rng = np.random.default_rng(n)
    cost = np.sum((rng.random((n, 1, 2)) - rng.random((1, n, 2)) ** 2) ** 2, axis=2)
    args = cost, *rng.dirichlet(np.full(n, 5.0), 2), 0.01
    return Problem(f"transport {n}", f.transport, np.zeros(n), args, held_out)


def _restoration(side: int, missing: float, held_out: bool) -> Problem:
    rng = np.random.default_rng(side)
    mask = 1.0 * (rng.random((side, side)) >= missing)
    observed = mask * (photograph(side) + 0.1 * rng.normal(size=mask.shape))
    name = f"{'inpainting' if missing else 'denoising'} {side}×{side}"
    return Problem(name, f.restoration, observed, (observed, mask, 0.08), held_out)


def single(libsvm: Path | None = None) -> Iterator[Problem]:
    yield fit("logistic", "breast_cancer", False)
    yield fit("logistic", "breast_cancer", True)
    yield fit("logistic", "fair", False)
    yield fit("logistic", "iris", False, held_out=True)
    yield fit("softmax", "iris", False)
    yield fit("softmax", "wine", False, held_out=True)
    yield fit("softmax", "wine", True)
    yield fit("poisson", "randhie", False)
    yield fit("poisson", "randhie", True, held_out=True)
    yield fit("huber", "diabetes", False)
    yield fit("huber", "diabetes", True, held_out=True)
    yield _quadratic(100, 1e5, False)
    yield _log_sum_exp(100, False)
    yield _transport(150, True)
    yield fit("softmax", "digits", True)
    yield fit("softmax", "digits", False, held_out=True)
    yield _quadratic(1000, 1e4, False)
    yield _log_sum_exp(400, True)
    yield _transport(500, False)
    yield _restoration(128, 0.7, True)
    yield _restoration(256, 0.0, False)
    yield _restoration(1000, 0.0, False)
    for name in ("mushrooms", "a9a.t", "w8a") if libsvm else ():
        X, y = datasets.load_svmlight_file(str(libsvm / name))
        args = X.toarray(), _signs(y), 1 / len(y)
        yield Problem(f"logistic {name}", f.logistic, np.zeros(X.shape[1]), args, name == "w8a")


def _path(problem: Problem, lanes: int, held_out: bool = False) -> Problem:
    args = *problem.args[:2], np.geomspace(1e-4, 1, lanes)
    return Problem(
        f"{problem.name}, {lanes} penalties",
        problem.fun,
        problem.x0,
        args,
        held_out,
        (None, None, 0),
    )


def small_fits(model: str, lanes: int, rows: int, held_out: bool = False) -> Problem:
    """Many small regressions, each with its own data and its own feature scales."""
    rng = np.random.default_rng(lanes)
    X = rng.normal(size=(lanes, rows, 5)) * np.exp(rng.normal(size=(lanes, 1, 5)) / 2)
    scores = np.einsum("lrn,ln->lr", X, rng.normal(size=(lanes, 5)))
    noisy = scores + rng.logistic(size=scores.shape)
    args = (X, np.sign(noisy), 0.01) if model == "logistic" else (X, noisy, 2.0)
    return Problem(
        f"{model}, {lanes:,} small fits",
        getattr(f, model),
        np.zeros(5),
        args,
        held_out,
        (0, 0, None),
    )


def batches() -> Iterator[Problem]:
    yield _path(fit("logistic", "breast_cancer", True), 128)
    yield _path(fit("logistic", "breast_cancer", False), 16)
    yield _path(fit("softmax", "digits", True), 16)
    yield small_fits("logistic", 10_000, 40)
    yield small_fits("huber", 100_000, 20, held_out=True)
    X, y = table("randhie")
    weights = np.random.default_rng(0).poisson(1.0, (256, len(y[::10]))).astype(float)
    args = X[::10], y[::10], weights
    yield Problem(
        "poisson randhie raw, 256 bootstraps", f.poisson, np.zeros(10), args, True, (None, None, 0)
    )


def _sparse(
    model: str, name: str, standardised: bool, fractions: Any, held_out: bool = False
) -> Problem:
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
    return Problem(title, fun, np.zeros(X.shape[1]), args, held_out, l1=l1)


def penalised() -> Iterator[Problem]:
    yield _sparse("squares", "diabetes", True, 0.01)
    yield _sparse("squares", "diabetes", False, 0.001, held_out=True)
    yield _sparse("logistic", "breast_cancer", True, 0.01)
    yield _sparse("logistic", "breast_cancer", False, 1e-4)
    yield _sparse("squares", "digits", False, 0.01, held_out=True)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2000)) + rng.normal(size=(500, 1)) / 2
    y = X[:, :30] @ rng.normal(size=30) + rng.normal(size=500)
    l1 = np.full(2000, 0.02 * np.abs(X.T @ y).max() / 500)
    yield Problem("L1 squares 500×2000", f.least_squares, np.zeros(2000), (X, y), l1=l1)
    for name, held_out in (("diabetes", False), ("digits", True)):
        X, y = table(name)
        yield Problem(
            f"nonnegative squares {name} raw",
            f.least_squares,
            np.zeros(X.shape[1]),
            (X, y),
            held_out,
            bounds=(0.0, np.inf),
        )
    image = _restoration(128, 0.0, False)
    yield Problem(
        "bounded denoising 128×128",
        image.fun,
        np.clip(image.x0, 0.2, 0.8),
        image.args,
        bounds=(0.2, 0.8),
    )
    yield _sparse("squares", "diabetes", True, np.geomspace(1e-3, 1, 64))
    yield _sparse("logistic", "breast_cancer", True, np.geomspace(1e-3, 1, 32))
    yield _sparse("squares", "randhie", False, np.geomspace(1e-4, 1, 16), held_out=True)


def everything(libsvm: Path | None = None) -> Iterator[Problem]:
    yield from single(libsvm)
    yield from batches()
    yield from penalised()
