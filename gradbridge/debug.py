"""`GRADBRIDGE_DEBUG`: showing what gradbridge otherwise keeps to itself."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def is_debugging() -> bool:
    return os.environ.get("GRADBRIDGE_DEBUG", "0") not in ("", "0")


def log_fallback(what: str) -> None:
    """Under GRADBRIDGE_DEBUG, say what happens instead, with the exception that is being handled if any."""
    if is_debugging():
        # Not `logging`, whose handlers are the script's to set up.
        cause = traceback.format_exc() if sys.exc_info()[0] else ""
        with suppress(AttributeError, OSError, ValueError):  # The script may have closed stderr.
            sys.stderr.write(f"gradbridge debug: {what}\n{cause}")


@contextmanager
def swallowed(what: str) -> Iterator[None]:
    """Suppress an exception in something that gradbridge can do without, and log it."""
    try:
        yield
    except Exception:
        log_fallback(f"failed at {what}")
