"""Seeded convex problems with known minimisers, built to fool stopping rules.

Each is f(x) = scale·Σ weightᵢ·φ(zᵢ) + offset, where z = Q(x - x*)/units for an orthogonal Q and
a convex φ with its minimum at zero. The weights set the condition number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

SIZES = (1, 2, 5, 20, 100, 1000, 100_000)
_SIZE_SHARES = (0.08, 0.17, 0.27, 0.25, 0.14, 0.08, 0.01)
SHAPES: dict[str, Callable[[Array], Array]] = {
    "quadratic": lambda z: z**2 / 2,
    "cosh": lambda z: 2 * jnp.sinh(z / 2) ** 2,
    "exponential": lambda z: jnp.expm1(z) - z,
    "huber": lambda z: jnp.where(abs(z) <= 1, z**2 / 2, abs(z) - 0.5),
    "soft absolute": lambda z: z**2 / (jnp.sqrt(1 + z**2) + 1),
    "barrier": lambda z: z - jnp.log1p(z),
    "quartic plus": lambda z: z**2 / 2 + z**4,
}


def objective(x: Array, data: dict[str, Array]) -> Array:
    z = _rotate((x - data["answer"]) / data["units"], data["mirrors"])
    terms = lax.switch(data["shape"], list(SHAPES.values()), z)
    return data["scale"] * jnp.sum(data["weights"] * terms) + data["offset"]


def _rotate(z: Any, mirrors: Any) -> Any:
    """A product of reflections. Zero mirrors leave z as it is."""
    if mirrors.ndim == 3:  # few unknowns: the product itself
        return (mirrors[0] * z).sum(axis=1)
    for mirror in mirrors:
        z = z - 2 * mirror * (mirror * z).sum()
    return z


@dataclass(frozen=True)
class Case:
    description: str
    x0: np.ndarray
    data: dict[str, np.ndarray]
    coupling: float  # the condition number that no change of units removes

    def error(self, x: Any) -> float:
        """The largest error of an entry, in its own unit and relative to the answer's size."""
        answer, units = self.data["answer"].astype(float), self.data["units"].astype(float)
        size = np.abs(answer / units).max() or np.abs(self.x0 / units).max()
        return float(
            np.nan_to_num(np.abs((np.asarray(x, float) - answer) / units), nan=np.inf).max() / size
        )

    @property
    def tol(self) -> float:
        """The default of `minimize`."""
        return 1e-6 if self.x0.dtype == np.float64 else 3e-4

    @property
    def resolvable(self) -> bool:
        """Whether one rounding of the gradient, magnified by the coupling, is within tol."""
        return bool(self.coupling * np.finfo(self.x0.dtype).eps <= self.tol)


def draw(seed: int, sizes: tuple[int, ...] | None = None) -> Case:
    rng = np.random.default_rng(seed)
    dtype = (np.float32, np.float64)[seed % 2]
    n = int(rng.choice(sizes) if sizes else rng.choice(SIZES, p=_SIZE_SHARES))
    shape = int(rng.integers(len(SHAPES)))
    rotated = n > 1 and rng.random() < 0.6
    spectrum = rng.choice(["even", "even", "two clusters", "one weak"])
    # An even spectrum of many coupled unknowns takes any first-order method √condition steps.
    condition = 10 ** rng.uniform(0, 4 if rotated and n > 100 and spectrum == "even" else 10)
    exponents = {
        "even": np.linspace(0, 1, n),
        "two clusters": 1.0 * (np.arange(n) >= n / 2),
        "one weak": 1.0 * (np.arange(n) == 1),
    }[spectrum]
    weights = condition ** -rng.permutation(exponents) * rng.uniform(0.5, 1, n)
    if n <= 100:
        mirrors = (np.linalg.qr(rng.normal(size=(n, n)))[0] if rotated else np.eye(n))[None]
    else:
        mirrors = rng.normal(size=(3, n))
        mirrors *= rotated / np.linalg.norm(mirrors, axis=1, keepdims=True)

    kind = rng.choice(["plain", "plain", "tiny", "huge", "mixed"])
    digits = 6 if dtype is np.float64 else 3
    powers = {
        "plain": 0,
        "tiny": -2 * digits,
        "huge": 2 * digits,
        "mixed": rng.uniform(-digits, digits, n),
    }
    units = 10.0 ** powers[kind] * np.ones(n)
    z0 = rng.normal(size=n) * rng.choice([0.1, 1, 5])
    z0 = np.maximum(z0, -0.9) if list(SHAPES)[shape] == "barrier" else z0
    away = units * (mirrors[0].T @ z0 if n <= 100 else _rotate(z0, mirrors[::-1]))
    place = rng.choice(["general", "general", "start at zero", "answer at zero"])
    answer = {
        "general": units * rng.normal(size=n),
        "start at zero": -away,
        "answer at zero": 0 * away,
    }[place]
    scale = 10 ** rng.choice([0, rng.uniform(-10, 10)])
    offset = scale * rng.choice([0, 0, 1, -1e4, 1e8])

    numbers = dict(
        answer=answer, units=units, mirrors=mirrors, weights=weights, scale=scale, offset=offset
    )
    data = {name: np.asarray(value, dtype) for name, value in numbers.items()}
    description = (
        f"seed {seed}: {dtype.__name__}, n={n}, {list(SHAPES)[shape]}, "
        f"{'rotated' if rotated else 'separable'} {condition:.0e} {spectrum}, {kind} units, "
        f"{place}, scale {scale:.0e}, offset {offset / scale:.0e}"
    )
    x0 = (answer + away).astype(dtype)
    return Case(description, x0, data | {"shape": np.int32(shape)}, condition if rotated else 1.0)
