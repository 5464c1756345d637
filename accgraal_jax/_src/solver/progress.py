"""A tqdm bar, fed from compiled code."""

from typing import Any

import jax
from jax import Array

from accgraal_jax._src import extras


class Bar:
    """It opens at its first update and closes when told, so one program can run many times."""

    def __init__(self, unit: str, total: int | None = None) -> None:
        self._tqdm = extras.require("tqdm.auto", "progress").tqdm
        self._options = {"unit": unit, "total": total}
        self._open: Any = None

    def advance(self, count: Array, **figures: Array) -> None:
        jax.debug.callback(self._advance, count, figures)

    def close(self, after: Array) -> None:
        jax.debug.callback(self._close, after)

    def _advance(self, count: Array, figures: dict[str, Array]) -> None:
        if self._open is None:
            self._open = self._tqdm(**self._options)
        self._open.set_postfix({k: f"{float(v):.6g}" for k, v in figures.items()}, refresh=False)
        self._open.update(int(count))

    def _close(self, _: Array) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None
