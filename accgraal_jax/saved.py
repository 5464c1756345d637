"""Saved formats. This module alone knows what earlier releases wrote.

Pickles and Flax bytes of every format open by themselves. Orbax and Equinox restore into a target,
so for a state that release 0.1 or 0.2 saved, use `migrate(restore(format_1(target)))`.
"""

import sys
import types
from typing import Any

import jax
import jax.numpy as jnp
lazy from flax import serialization

from accgraal_jax._src.records import SAVED_CLASSES
from accgraal_jax._src.solver.solution import History, Solution
from accgraal_jax._src.states import VERSION, Patience, SolverState, TransformState
from accgraal_jax._src.termination.status import Status

__all__ = ["format_1", "migrate"]


@jax.tree_util.register_pytree_with_keys_class
class _Format1:
    """A record of format 1. It flattens as those did, in the order of its fields' names."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(vars(self)))
        return [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> _Format1:
        return cls(**dict(zip(names, values)))


def format_1(target: Any) -> Any:
    """The tree with each of our states laid out as releases 0.1 and 0.2 saved it."""
    kinds = SolverState | TransformState
    return jax.tree.map(
        lambda node: _lay_out(node) if isinstance(node, kinds) else node,
        target,
        is_leaf=lambda node: isinstance(node, kinds),
    )


def migrate(restored: Any) -> Any:
    """The tree with each state of format 1 in today's. A run continues from its x̄ and metric."""
    return jax.tree.map(
        lambda node: _migrate(vars(node)) if isinstance(node, _Format1) else node,
        restored,
        is_leaf=lambda node: isinstance(node, _Format1),
    )


def _lay_out(state: SolverState | TransformState) -> _Format1:
    method = state.method

    def scalars(floats: str = "", counts: str = "", flags: str = "") -> dict[str, Any]:
        kinds = (floats, method.residual.dtype), (counts, jnp.int32), (flags, bool)
        return {name: jnp.zeros((), dtype) for names, dtype in kinds for name in names.split()}

    one_call = _Format1(
        best=method.best,
        epoch=method.epoch,
        metric=method.metric,
        watchdog=_Format1(**scalars("record", "idle doublings")),
        **scalars("grad_length curvature first_step first_residual", "count wild_run"),
        **scalars("reach planned promise", flags="restarting"),
    )
    if isinstance(state, TransformState):
        return one_call
    return _Format1(
        method=one_call if state.paper is None else _Format1(paper=state.paper, best=method.best),
        monitor=_Format1(
            unit=method.best.x,
            anchor=method.best.x,
            **scalars("anchor_residual residual sensitivity wander stride extent", "drift age"),
            **scalars("record_residual record_value record_fall fall", "floor_hits record_age"),
        ),
        agenda=_Format1(**scalars("caution", "routine_age interval floor_limit", "due candidate")),
        **scalars("value_scale", "status"),
    )


def _migrate(old: dict[str, Any]) -> SolverState | TransformState:
    if "monitor" not in old:
        blank = TransformState.blank(old["best"].x, old["metric"], has_prox=False)
        method = blank.method.replace(best=old["best"])
        return blank.replace(method=method, returns_to_best=jnp.asarray(old["count"] > 0))

    inner, age = old["method"], old["monitor"].age
    paper = getattr(inner, "paper", None)
    if isinstance(inner, TransformState):  # a pickle's parts are migrated before the whole
        method = inner.method
    else:
        method = _migrate({"metric": None, "count": 0} | vars(inner)).method
    patience = Patience(age=age, idle=0 * age, error=method.residual + jnp.inf)
    return SolverState(version=jnp.int32(VERSION), method=method, paper=paper, patience=patience)


def _current(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    """Refuse a later format, and add what the results of format 1 lacked."""
    version = fields.get("version")
    if version is not None and jnp.max(version) > VERSION:
        raise ValueError(f"This state is in format {version}. Upgrade accgraal_jax to open it.")
    if kind is Solution and "error" not in fields:
        value = fields["value"]
        return fields | {
            "error": jnp.full_like(value, jnp.inf),
            "unique": jnp.ones_like(value, bool),
        }
    if kind is History and "kind" not in fields:
        return fields | {"kind": jnp.zeros_like(fields["restart"], jnp.int8)}
    return fields


def rebuild(name: str, fields: dict[str, Any]) -> Any:
    """What pickles call."""
    return SAVED_CLASSES[name](**_current(SAVED_CLASSES[name], fields))


def from_flax(target: Any, fields: dict[str, Any]) -> Any:
    """What Flax calls."""

    def restore(target: Any, fields: Any) -> Any:
        if not isinstance(target, _Format1):
            return serialization.from_state_dict(target, fields)
        return _Format1(
            **{name: restore(part, fields[name]) for name, part in vars(target).items()}
        )

    if isinstance(target, SolverState | TransformState) and "version" not in fields:
        return migrate(restore(format_1(target), fields))
    fields = _current(type(target), fields)
    return target.replace(**serialization.from_state_dict(vars(target), fields))


class _Unpickled(_Format1):
    """A pickle of format 1 makes one of these, and it turns itself into today's record."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        name = type(self).__name__
        if name in ("OneCallState", "SolverState"):
            new: Any = _migrate(fields)
        else:
            new = rebuild(name, fields) if name in SAVED_CLASSES else _Format1(**fields)
        vars(self).update(vars(new))
        self.__class__ = type(new)  # type: ignore[assignment]


# A pickle names the module of each class in it.
_FORMAT_1_MODULES = {
    "method": "",
    "method.epoch": "Epoch",
    "method.one_call": "OneCallState",
    "method.paper": "PaperState",
    "method.restart": "Watchdog",
    "method.segment": "Point",
    "metrics": "",
    "metrics.dense": "Dense",
    "metrics.diagonal": "Diagonal",
    "metrics.limited_memory": "LimitedMemory",
    "solver": "",
    "solver.monitor": "Monitor",
    "solver.solution": "History Solution",
    "solver.state": "Agenda SolverState",
    "solver.status": "",
    "solver.steppers": "PaperRun",
}
for _path, _names in _FORMAT_1_MODULES.items():
    _module = sys.modules[f"accgraal_jax.{_path}"] = types.ModuleType(f"accgraal_jax.{_path}")
    vars(_module).update({name: type(name, (_Unpickled,), {}) for name in _names.split()})
    vars(_module).update(__path__=[], Status=Status)
