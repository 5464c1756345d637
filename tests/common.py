"""Small problems and drivers that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accgraal_jax._src.newton.work import Work
from accgraal_jax._src.problem import Problem

CENTRE = np.array([1.0, -2.0, 3.0, 0.5])
STIFFNESS = np.array([1.0, 3.0, 10.0, 30.0])


def bowl(x, centre=CENTRE):
    return jnp.sum(STIFFNESS.astype(x.dtype) * (x - centre.astype(x.dtype)) ** 2) / 2


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def problem_of(fun, size):
    return Problem(fun, None, jnp.zeros(size), 2e-16, Work(0, 0, False), True)


def regression(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, columns))
    return X, X @ rng.normal(size=columns) + rng.normal(size=rows)


def train(opt, fun, params, steps, with_value=True, record=lambda params, state: None):
    """The usual optax loop. Returns the last parameters and state, and the records."""

    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(fun)(params)
        extras = dict(value=value, value_fn=fun) if with_value else {}
        updates, state = opt.update(optax.tree.conj(grads), state, params, **extras)
        params = optax.apply_updates(params, updates)
        return (params, state), record(params, state)

    (params, state), records = jax.lax.scan(step, (params, opt.init(params)), length=steps)
    return params, state, records
