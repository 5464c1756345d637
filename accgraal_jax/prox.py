"""Penalties and constraints for `prox=`.

A strength is a scalar, an array with one weight per entry, or a pytree prefix of the
parameters: `{"w": 0.1, "b": 0.0}` leaves an intercept unpenalised. Strengths may be traced.
"""

from collections.abc import Callable
from typing import Any

from accgraal_jax._src.records import Saved

__all__ = ["custom", "elastic_net", "group_lasso", "l1", "nuclear", "projection", "psd"]


class ElasticNet(Saved):
    l1: Any
    l2: Any


class GroupLasso(Saved):
    strength: Any
    groups: Any


class Nuclear(Saved):
    strength: Any


class PSD(Saved):
    pass


class Custom(Saved):
    prox: Callable[..., Any]
    penalty: Callable[..., Any] | None  # None for a projection
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def l1(strength: Any = 1.0) -> ElasticNet:
    """The lasso penalty Σ strength·|x|. It can be combined with `bounds` and `equality`.

    Args:
        strength: Zero or more, in any form that this module describes.

    Returns:
        A value for `prox=`.

    References:
        Tibshirani, "Regression Shrinkage and Selection via the Lasso", 1996.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.l1(1.0), jnp.array([3.0, 0.5])
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x))
        2.00 0.00
    """
    return ElasticNet(l1=strength, l2=None)


def elastic_net(l1: Any, l2: Any) -> ElasticNet:
    """The penalty Σ l1·|x| + ½ Σ l2·x². It can be combined with `bounds` and `equality`.

    Args:
        l1: A strength. In scikit-learn's terms, `alpha * l1_ratio`.
        l2: A strength. In scikit-learn's terms, `alpha * (1 - l1_ratio)`.

    Returns:
        A value for `prox=`.

    References:
        Zou and Hastie, "Regularization and Variable Selection via the Elastic Net", 2005.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.elastic_net(1.0, 1.0), jnp.array([3.0, 0.5])
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x))
        1.00 0.00
    """
    return ElasticNet(l1=l1, l2=l2)


def group_lasso(strength: Any, groups: Any = None) -> GroupLasso:
    """The penalty Σ ‖strength·x‖₂ over groups of entries.

    Args:
        strength: As for `l1`. Where it varies within a group, the largest is used.
        groups: Integer labels that broadcast to each leaf, or a pytree prefix of them. Entries
            of one leaf with equal labels form a group: for the rows of a matrix, use
            `np.arange(rows)[:, None]`. By default each leaf is one group.

    Returns:
        A value for `prox=`.

    References:
        Yuan and Lin, "Model Selection and Estimation in Regression with Grouped Variables", 2006.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.group_lasso(1.0), jnp.array([3.0, 4.0])
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x))
        2.40 3.20
    """
    return GroupLasso(strength=strength, groups=groups)


def nuclear(strength: Any = 1.0) -> Nuclear:
    """The penalty strength·Σ σᵢ on the singular values of each leaf that has two axes.

    It favours matrices of low rank. Vectors and scalars among the parameters stay free.

    Args:
        strength: A scalar, or a pytree prefix of scalars.

    Returns:
        A value for `prox=`.

    References:
        Cai, Candès and Shen, "A Singular Value Thresholding Algorithm for Matrix Completion", 2010.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.nuclear(1.0), jnp.diag(jnp.array([3.0, 2.0]))
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x.diagonal()))
        2.00 1.00
    """
    return Nuclear(strength=strength)


def psd() -> PSD:
    """Keep each leaf that has two axes symmetric and positive semidefinite.

    Vectors and scalars among the parameters stay free.

    Returns:
        A value for `prox=`.

    References:
        Higham, "Computing a Nearest Symmetric Positive Semidefinite Matrix", 1988.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.psd(), jnp.array([[1.0, 2], [2, 1]])
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x[0]))
        1.50 1.50
    """
    return PSD()


def projection(project: Callable[..., Any], *args: Any, **kwargs: Any) -> Custom:
    """Keep x in a convex set, given its Euclidean projection.

    Args:
        project: `project(x, *args, **kwargs)` returns the nearest point of the set. Any convex
            member of `optax.projections` fits. One that needs no more can be `prox=` itself.
        *args: Passed to it, like `kwargs`. They may be traced and differentiated.

    Returns:
        A value for `prox=`.

    References:
        Parikh and Boyd, "Proximal Algorithms", 2014, section 6.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox, target = ag.prox.projection(jnp.minimum, 1.0), jnp.array([3.0, 0.5])
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x))
        1.00 0.50
    """
    return Custom(prox=project, penalty=None, args=args, kwargs=kwargs)


def custom(prox: Callable[..., Any], penalty: Callable[..., Any], *args: Any) -> Custom:
    """Your own convex penalty h.

    Args:
        prox: `prox(v, step, *args)` returns the x that minimises step·h(x) + ½‖x - v‖².
        penalty: `penalty(x, *args)` returns h(x), which decides whether a step is kept.
        *args: Passed to both. They may be traced and differentiated.

    Returns:
        A value for `prox=`.

    References:
        Parikh and Boyd, "Proximal Algorithms", 2014.

    Examples:
        >>> import jax.numpy as jnp, accgraal_jax as ag
        >>> prox = ag.prox.custom(lambda v, step: v / (1 + 2 * step), lambda x: x @ x)
        >>> target = jnp.ones(2)
        >>> sol = ag.minimize(lambda x: jnp.sum((x - target) ** 2) / 2, 0 * target, prox=prox)
        >>> print(*(f"{x:.2f}" for x in sol.x))
        0.33 0.33
    """
    return Custom(prox=prox, penalty=penalty, args=args, kwargs={})
