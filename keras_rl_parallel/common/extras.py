"""Imports an optional package, or says how to get it."""

import importlib
from typing import Any


def require(module: str, purpose: str, packages: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {error.name}, which is not installed. Run: pip install {packages}"
        ) from None
