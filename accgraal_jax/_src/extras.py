"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}. Install it, or the '{extra}' extra: "
            f"pip install '.[{extra}]' in a clone of accgraal-jax."
        ) from error
