"""A rough count of an objective's arithmetic, from its trace."""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params


class Work(NamedTuple):
    entrywise: float  # the entries that operations touch
    products: float  # the same for matrix products, or their multiplications if those take longer

    @property
    def total(self) -> float:
        return self.entrywise + self.products

    @classmethod
    def of(cls, jaxpr: Jaxpr) -> "Work":
        entrywise = products = 0.0
        for equation in jaxpr.eqns:
            inner = [cls.of(part) for part in jaxprs_in_params(equation.params)]
            variables = (*equation.invars, *equation.outvars)
            sizes = [math.prod(getattr(v.aval, "shape", ())) for v in variables]
            if any(part.total for part in inner):
                repeats = equation.params.get("length", 1)
                entrywise += repeats * sum(part.entrywise for part in inner)
                products += repeats * sum(part.products for part in inner)
            elif equation.primitive.name == "dot_general":
                products += max(*sizes, math.sqrt(math.prod(sizes)) / 4)
            else:
                entrywise += max(sizes, default=0)
        return cls(entrywise, products)
