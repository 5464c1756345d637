"""A tqdm bar, fed from compiled code."""

import threading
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
        self._lock = threading.Lock()  # each device calls back from its own thread

    def advance(self, count: Array | int, **figures: Array) -> None:
        jax.debug.callback(self._advance, count, figures)

    def close(self, after: Array | int) -> None:
        jax.debug.callback(self._close, after)

    def _advance(self, count: Array, figures: dict[str, Array]) -> None:
        postfix = {name: f"{float(figure):.6g}" for name, figure in figures.items()}
        with self._lock:
            if self._open is None:
                self._open = self._tqdm(**self._options)
            self._open.set_postfix(postfix, refresh=False)
            self._open.update(int(count))

    def _close(self, _: Array) -> None:
        if self._open is not None:
            self._open.close()
        self._open = None
