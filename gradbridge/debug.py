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
    """Log what happens instead, with the exception that is being handled if any.

    It goes to stderr under GRADBRIDGE_DEBUG, and is appended to the file that GRADBRIDGE_DEBUG_FILE names.
    Not to `logging`, whose handlers are the script's to set up.
    """
    path = os.environ.get("GRADBRIDGE_DEBUG_FILE")
    if not (path or is_debugging()):
        return
    entry = f"gradbridge debug: {what}\n{traceback.format_exc() if sys.exc_info()[0] else ''}"
    with suppress(AttributeError, OSError, ValueError):  # The script may have closed stderr.
        if path:
            with open(path, "a", encoding="utf-8") as file:
                file.write(entry)
        if is_debugging():
            sys.stderr.write(entry)


@contextmanager
def swallowed(what: str) -> Iterator[None]:
    """Suppress an exception in something that gradbridge can do without, and log it."""
    try:
        yield
    except Exception:
        log_fallback(f"failed at {what}")
