"""Keeping our own work from showing warnings."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _InThread:
    """Stands in for the pattern of a warning filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def without_warnings() -> Iterator[None]:
    """`catch_warnings` would silence other threads too, and make the script's own warnings show again."""
    filters: Any = warnings.filters
    entry = ("ignore", _InThread(), Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(entry)
