"""The methods that the paper compares itself with, as NumPy generators on one driver.

Each takes a `Task`, calls it for (f, ∇f), and yields its step size once an iteration.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from numpy.linalg import norm
from scipy.optimize import minimize_scalar

import accgraal_jax as ag

Steps = Iterator[float]


@dataclass
class Task:
    """A problem, the constants that some methods must be told, and a log of evaluations."""

    fun: Callable[..., Any]
    x0: np.ndarray
    least: float = 0.0
    L0: float = np.nan  # ‖∇²f‖ ≤ L0 + L1‖∇f‖
    L1: float = 0.0
    distance: float = np.nan  # ‖x₀ - x*‖
    prox: Callable[[Any, float], Any] = lambda v, step: v  # of a penalty h, for a composite task
    penalty: Callable[[Any], Any] = lambda x: 0.0
    gaps: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.oracle = jax.jit(jax.value_and_grad(self.fun))

    def __call__(self, x: np.ndarray) -> tuple[np.float64, np.ndarray]:
        value, grad = map(np.asarray, self.oracle(x))
        self.gaps.append(float(value + self.penalty(x)) - self.least)
        return np.float64(value), grad

    def secant(self) -> float:
        """An estimate of L at x₀, from a unit step. It is given free of charge."""
        grad = np.asarray(self.oracle(self.x0)[1])
        return norm(self.oracle(self.x0 - grad / norm(grad))[1] - grad)


def run(
    method: Callable[[Task], Steps], task: Task, budget: int, goal: float = -np.inf
) -> tuple[np.ndarray, list[float]]:
    """The least gap after each evaluation, and the step sizes, until the goal or the budget."""
    task.gaps, steps = [], []
    with np.errstate(all="ignore"):
        for step in method(task):
            steps.append(step)
            if len(task.gaps) >= budget or any(gap <= goal for gap in task.gaps[-3:]):
                break
    return np.fmin.accumulate(task.gaps), steps


def cost(method: Callable[[Task], Steps], task: Task, budget: int, goal: float) -> float:
    """Evaluations to reach the goal; infinite past the budget."""
    reached = run(method, task, budget, goal)[0] <= goal
    return reached.argmax() + 1 if reached.any() else np.inf


def accgraal(task: Task, **options: Any) -> Steps:
    opt, is_paper = ag.accgraal(**options), options.get("variant") == "paper"

    @jax.jit
    def step(x: Any, state: Any, value: Any, grad: Any) -> Any:
        updates, state = opt.update(grad, state, x, value=value, value_fn=task.fun)
        return optax.apply_updates(x, updates), state

    x, state = task.x0, opt.init(task.x0)
    while True:
        x, state = step(x, state, *task(x))
        if is_paper:
            task.gaps.append(float(state.bar.value) - task.least)  # its second evaluation
        yield float((state if is_paper else state.method.epoch).eta)


def gradient_descent(task: Task) -> Steps:
    x = task.x0
    while True:
        g = task(x)[1]
        step = 1 / (task.L0 + task.L1 * norm(g))
        x = x - step * g
        yield step


def similar_triangles(task: Task) -> Steps:
    """Nesterov's acceleration with known L (Gasnikov and Nesterov, arXiv 1604.05275)."""
    x, z, A, L = task.x0, task.x0, 0.0, task.L0
    while True:
        a = (1 + np.sqrt(1 + 4 * L * A)) / (2 * L)
        z = z - a * task((A * x + a * z) / (A + a))[1]
        x, A = (A * x + a * z) / (A + a), A + a
        yield a


def fista(task: Task) -> Steps:
    """Beck and Teboulle's method with backtracking, and a restart when F rises.

    L shrinks by a tenth before each search. Both evaluations of an iteration count.
    """
    x = y = task.x0
    t, L, F = 1.0, task.secant(), np.inf
    while True:
        f, g = task(y)
        task.gaps[-1] = task.gaps[-1] if y is x else np.inf  # y need not be feasible
        L *= 0.9
        while True:
            new = np.asarray(task.prox(y - g / L, 1 / L))
            model = f + np.vdot(g, new - y) + L / 2 * np.sum((new - y) ** 2)
            if task(new)[0] <= model + 1e-15 * abs(f):
                break
            L *= 2
        t = 1.0 if task.gaps[-1] > F else t
        t_next = (1 + np.sqrt(1 + 4 * t * t)) / 2
        x, y, t, F = new, new + (t - 1) / t_next * (new - x), t_next, task.gaps[-1]
        yield 1 / L


def adagrad_norm(task: Task) -> Steps:
    """With the step that its theory asks for, ‖x₀ - x*‖."""
    x, total = task.x0, 0.0
    while True:
        g = task(x)[1]
        total += g @ g
        x = x - task.distance / np.sqrt(total) * g
        yield task.distance / np.sqrt(total)


def adaptive_graal(task: Task, phi: float = 1.5) -> Steps:
    """Malitsky, arXiv 1803.08832."""
    before, g_before = task.x0, task(task.x0)[1]
    x = x_bar = before - 1e-6 * g_before / norm(g_before)
    step, theta = None, 1.0
    while True:
        g = task(x)[1]
        ell = norm(g - g_before) / norm(x - before)
        step = phi / (2 * ell) if step is None else step
        new = np.nanmin([(1 / phi + 1 / phi**2) * step, phi * theta / (4 * step * ell**2), 1e6])
        x_bar = ((phi - 1) * x + x_bar) / phi
        before, g_before, x, theta, step = x, g, x_bar - new * g, phi * new / step, new
        yield step


def adgd(task: Task) -> Steps:
    """Malitsky and Mishchenko, arXiv 1910.09529."""
    before, g_before, theta = task.x0, task(task.x0)[1], np.inf
    step = 1e-6 / norm(g_before)
    x = before - step * g_before
    while True:
        g = task(x)[1]
        new = np.fmin(np.sqrt(1 + theta) * step, norm(x - before) / (2 * norm(g - g_before)))
        before, g_before, x, theta, step = x, g, x - new * g, new / step, new
        yield step


def _bregman_estimate(old: tuple[Any, ...], new: tuple[Any, ...]) -> np.float64:
    (x0, f0, g0), (x1, f1, g1) = old, new
    divergence = f0 - f1 - g1 @ (x0 - x1)
    return norm(g1 - g0) ** 2 / (2 * divergence) if divergence > 0 else np.float64(0)


def ac_fgm(task: Task, initial_step: float | None = None, alpha: float = 0.1) -> Steps:
    """Li and Lan, arXiv 2310.10082."""
    beta, y, g0 = 1 - np.sqrt(6) / 3, task.x0, task(task.x0)[1]
    for eta in (1.6 / (1.5**i * task.secant()) for i in itertools.count()):
        eta = initial_step or eta
        x = y - eta * g0
        f, g = task(x)
        L = norm(g - g0) / norm(x - y)
        if initial_step or eta * L <= 0.4:
            break
    yield eta
    eta, tau_before, tau = np.fmin((1 - beta) * eta, 1 / (4 * L)), 0.0, 1.0
    while True:
        z = y - eta * g
        y, old = (1 - beta) * y + beta * z, (x, f, g)
        x = (z + tau * x) / (1 + tau)
        f, g = task(x)
        yield eta
        L = _bregman_estimate(old, (x, f, g))
        eta = min(4 / 3 * eta, (tau_before + 1) * eta / tau, tau / (4 * L))
        tau_before, tau = tau, tau + alpha / 2 + 2 * (1 - alpha) * eta * L / tau


def _adanag(task: Task, step: float, schedule: Iterator[tuple[float, ...]]) -> Steps:
    """Suh and Ma, arXiv 2505.11670. The schedule gives α_k, τ_k, τ_{k+1}, u_k and q_k."""
    x = z = task.x0
    f, g = task(x)
    for alpha, tau, tau_next, u, q in schedule:
        z, old = z - step * alpha * tau * g, (x, f, g)
        x = (1 - 1 / tau_next) * (x - step * g) + z / tau_next
        f, g = task(x)
        yield step
        step = min(u * step, q / _bregman_estimate(old, (x, f, g)))


def adanag(task: Task, initial_step: float | None = None) -> Steps:
    def schedule() -> Iterator[tuple[float, ...]]:
        thetas = itertools.accumulate(
            itertools.count(), lambda t, _: (1 + np.sqrt(1 + 4 * t * t)) / 2, initial=1.0
        )
        for k, (tau, tau_next) in enumerate(itertools.pairwise(itertools.islice(thetas, 2, None))):
            a, a_next = (1 - 1 / tau) / 2, (1 - 1 / tau_next) / 2
            if k == 0:
                yield 0.470724, tau, tau_next, 0.674477, 0.286989
            else:
                yield a, tau, tau_next, a / a_next, a**2 / (a_next + a**2)

    return _adanag(task, initial_step or 0.425499 / task.secant(), schedule())


def adanag_g12(task: Task, initial_step: float | None = None) -> Steps:
    def tau(k: int) -> float:
        return (k + 14) / 12

    def alpha(k: int) -> float:
        return ((k + 3) / (k + 14)) ** 2 / 2

    def A(k: int) -> float:
        return alpha(k + 1) * tau(k + 1) * (tau(k + 1) - 1) if k >= 0 else 0

    def B(k: int) -> float:
        return (alpha(k) * tau(k)) ** 2 * ((tau(k) - 1) ** 2 / (alpha(k - 1) * tau(k - 1) ** 2) - 1)

    def entry(k: int) -> tuple[float, ...]:
        q = 1 / (A(k) / B(k) + (B(k + 1) + (alpha(k + 1) * tau(k + 1)) ** 2) / A(k))
        return alpha(k), tau(k), tau(k + 1), (A(k - 1) + alpha(k) * tau(k)) / A(k), q

    return _adanag(task, initial_step or 21 / 802 / task.secant(), map(entry, itertools.count()))


def gorbunov(task: Task) -> Steps:
    """(L₀,L₁)-STM, arXiv 2409.14989."""
    x, z, A, G = task.x0, task.x0, 0.0, 0.0
    for k in itertools.count():
        a = 0.2836 * (k + 2) / 2
        g = task((A * x + a * z) / (A + a))[1]
        G = max(G, task.L0 + task.L1 * norm(g))
        z = z - a * g / G
        x, A = (A * x + a * z) / (A + a), A + a
        yield a / G


def vankov(task: Task) -> Steps:
    """AGMsDR, arXiv 2410.10800. Its search along a segment is counted."""
    x, v, A = task.x0, task.x0, 0.0
    while True:
        along = functools.partial(lambda x, v, t: task(x + t * (v - x))[0], x, v)
        t = minimize_scalar(along, bounds=(0, 1), method="bounded", options={"xatol": 1e-3}).x
        y = min((x, x + t * (v - x)), key=lambda point: task.oracle(point)[0])
        f, p = task(y)
        x = y - p / (task.L0 + 1.5 * task.L1 * norm(p))
        M = np.fmax(p @ p / (2 * abs(f - task(x)[0])), 1e-300)
        a = (1 + np.sqrt(1 + 4 * M * A)) / (2 * M)
        v, A = v - np.nan_to_num(a) * p, A + np.nan_to_num(a)
        yield a


def tyurin(task: Task) -> Steps:
    """arXiv 2508.06884."""
    x, u, L0, L1 = task.x0, task.x0, task.L0, task.L1
    f, g = task(x)
    Gamma = 2 * (f - task.least) / task.distance**2
    while True:
        t = Gamma * task.distance**2
        gamma = 1 / (L0 + 4 * L1 * (4 * L1 * t + np.sqrt(16 * L1**2 * t**2 + 2 * L0 * t)))
        a = np.sqrt(gamma * Gamma)
        x = (x + a * u - gamma * g) / (1 + a)
        g = task(x)[1]
        u, Gamma = u - a / Gamma * g, Gamma / (1 + a)
        yield gamma


def li(task: Task) -> Steps:
    """Nesterov's method with the step of arXiv 2306.01264."""
    f, g = task(task.x0)
    G = norm(g)
    for _ in range(100):  # the least G that meets its own condition
        L = task.L0 + 2 * task.L1 * G
        G = max(norm(g), 8 * np.sqrt(L * (f - task.least + task.distance**2)))
    x, z, B, eta = task.x0, task.x0, 0.0, min(1 / (16 * L**2), 1 / (2 * L))
    while True:
        rise = (1 + np.sqrt(1 + 4 * B)) / 2
        B += rise
        y = x + rise / (B + 1 / eta) * (z - x)
        g = task(y)[1]
        x, z = y - eta * g, z - eta * rise * g
        yield eta


OURS = {"one-call (ours)": accgraal, "paper": functools.partial(accgraal, variant="paper")}
TUNING_FREE = {
    "adaptive GRAAL": adaptive_graal,
    "AdGD": adgd,
    "AC-FGM": ac_fgm,
    "AdaNAG": adanag,
    "AdaNAG-G12": adanag_g12,
    "FISTA": fista,
}
# A star marks a rule that was not checked against its paper or its authors' code.
TOLD_L = {
    "gradient descent": gradient_descent,
    "AGD/STM": similar_triangles,
    "AdaGrad-norm*": adagrad_norm,
}
TOLD_L0_L1 = {
    "Li et al.*": li,
    "Gorbunov et al.*": gorbunov,
    "Vankov et al.*": vankov,
    "Tyurin*": tyurin,
}
