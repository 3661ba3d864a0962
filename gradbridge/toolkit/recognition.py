"""Recognising a framework's values without importing it."""

from __future__ import annotations

import sys
from typing import Any


def is_instance(value: Any, module: str, *paths: str) -> bool:
    """Whether a value belongs to one of the classes at these dotted paths, if the module is imported."""
    loaded = sys.modules.get(module)
    for path in paths if loaded is not None else ():
        found: Any = loaded
        for name in path.split("."):
            found = getattr(found, name, None)
        if isinstance(found, type) and isinstance(value, found):
            return True
    return False
