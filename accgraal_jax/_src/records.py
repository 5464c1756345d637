"""Immutable pytree records that the common checkpointing tools can save."""

import contextlib
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

import chex
import jax.export
lazy from flax import serialization

lazy from accgraal_jax import saved

SAVED_CLASSES: dict[str, type] = {}


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record:
    """Each subclass becomes a frozen chex dataclass."""

    def __init_subclass__(cls, base: bool = False) -> None:
        if not base:
            chex.dataclass(cls, frozen=True, mappable_dataclass=False)

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...


class Saved(Record, base=True):
    """A record that users may save. Its name and fields are part of the saved format.

    Pickles find it in `accgraal_jax.saved`, so that it can move between private modules.
    """

    def __init_subclass__(cls, saved: bool = True) -> None:
        super().__init_subclass__()
        if not saved:
            return
        SAVED_CLASSES[cls.__name__] = cls
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"accgraal_jax.{cls.__name__}",
            serialize_auxdata=lambda names: " ".join(names).encode(),
            deserialize_auxdata=lambda names: tuple(bytes(names).decode().split()),
        )
        with contextlib.suppress(ImportError):  # Flax is optional
            _register_with_flax(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved.rebuild, (type(self).__name__, vars(self))


def _register_with_flax(cls: type) -> None:
    def save(record: Any) -> dict[str, Any]:
        return serialization.to_state_dict(vars(record))

    def restore(target: Any, fields: dict[str, Any]) -> Any:
        return saved.from_flax(target, fields)

    serialization.register_serialization_state(cls, save, restore)
