"""A rough count of an objective's arithmetic, from its trace."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

_LAPACK = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}
_ACCELERATOR_SPEED = 1000  # its arithmetic in a kernel's fixed time, over a CPU's, on an H100


class Work(NamedTuple):
    entrywise: float  # the entries that operations touch
    products: float  # the same for matrix products, or their multiplications if those take longer
    calls_lapack: bool

    @property
    def total(self) -> float:
        return self.entrywise + self.products

    @classmethod
    def of(cls, equations: Iterable[JaxprEqn]) -> Work:
        entrywise, products, calls_lapack = 0.0, 0.0, False
        for equation in equations:
            params = jax.tree.leaves(equation.params)
            inner = [cls.of(p.eqns) for p in params if isinstance(p, Jaxpr | ClosedJaxpr)]
            variables = (*equation.invars, *equation.outvars)
            sizes = [math.prod(getattr(v.aval, "shape", ())) for v in variables]
            calls_lapack |= equation.primitive.name in _LAPACK or any(p.calls_lapack for p in inner)
            if any(part.total for part in inner):
                repeats = equation.params.get("length", 1)
                entrywise += repeats * sum(part.entrywise for part in inner)
                products += repeats * sum(part.products for part in inner)
            elif equation.primitive.name == "dot_general":
                products += max(*sizes, math.sqrt(math.prod(sizes)) / 4)
            else:
                entrywise += max(sizes, default=0)
        return cls(entrywise, products, calls_lapack)

    def hessian_cost(self, size: int, is_dense: bool, lanes: int) -> float:
        """The steps that take as long as forming and factorising the Hessian."""
        # In nanoseconds, fitted on two CPU cores. Products gain fourfold from being done together.
        load = lanes if jax.default_backend() == "cpu" else lanes / _ACCELERATOR_SPEED
        evaluation = self.entrywise + 0.17 * self.products
        step = evaluation + 4000 / load + (100 + 0.6 * size**2 if is_dense else 40 * size)
        pivot = 700 / load + 0.3 * size**2 if is_dense else 0.01 * size**2
        column = 0.4 * self.entrywise + 0.04 * self.products + pivot
        return (15_000 / load + evaluation + size * column) / step
