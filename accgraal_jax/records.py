"""Immutable pytree records that the common checkpointing tools can save."""

import contextlib
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

import chex
import jax.export


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Each subclass becomes a frozen chex dataclass."""

    def __init_subclass__(cls) -> None:
        chex.dataclass(cls, frozen=True, mappable_dataclass=False)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__name__}",
            serialize_auxdata=lambda names: " ".join(names).encode(),
            deserialize_auxdata=lambda names: tuple(bytes(names).decode().split()),
        )
        with contextlib.suppress(ImportError):  # Flax is optional
            _register_with_flax(cls)

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...


def _register_with_flax(cls: type) -> None:
    from flax import serialization

    def save(record: Any) -> dict[str, Any]:
        return serialization.to_state_dict(vars(record))

    def restore(target: Any, saved: dict[str, Any]) -> Any:
        return target.replace(**serialization.from_state_dict(vars(target), saved))

    serialization.register_serialization_state(cls, save, restore)
