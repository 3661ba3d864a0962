"""`GRADBRIDGE_DEBUG`: showing what gradbridge otherwise keeps to itself."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def is_debugging() -> bool:
    return os.environ.get("GRADBRIDGE_DEBUG", "0") not in ("", "0")


@functools.lru_cache(4096)
def is_own_module(name: object) -> bool:
    return isinstance(name, str) and name.startswith(("gradbridge.", "gradbridge_"))


def log_fallback(what: str) -> None:
    """Log a fault: what happens instead, with the exception that is being handled if any.

    It goes to stderr under GRADBRIDGE_DEBUG, and is appended to the file that GRADBRIDGE_DEBUG_FILE names.
    Not to `logging`, whose handlers are the script's to set up.
    """
    if path := os.environ.get("GRADBRIDGE_DEBUG_FILE"):
        with suppress(OSError, ValueError), open(path, "a", encoding="utf-8") as file:
            file.write(_entry(what))
    _show(what)


def log_answer(what: str) -> None:
    """Log an exception that is expected by design: it decides a verdict or a route, and nothing is lost.

    It is no fault, and stays out of GRADBRIDGE_DEBUG_FILE, unless it is a slip in gradbridge's own code.
    """
    (log_fallback if _is_own_slip(sys.exc_info()[1]) else _show)(what)


def _is_own_slip(error: BaseException | None) -> bool:
    """Whether a line of ours raised it, and not by one of our own classes or as a kernel's RuntimeError."""
    if error is None or type(error).__module__ != "builtins" or isinstance(error, RuntimeError):
        return False
    # JAX cuts its frames out of a traceback and adds a note, so its complaints seem to come from our line.
    if hasattr(error, "__notes__") and not isinstance(error, (AttributeError, LookupError)):
        return False
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(is_own_module, modules[-1:]))


def _entry(what: str) -> str:
    return f"gradbridge debug: {what}\n{traceback.format_exc() if sys.exc_info()[1] else ''}"


def _show(what: str) -> None:
    if is_debugging():
        with suppress(AttributeError, OSError, ValueError):  # The script may have closed stderr.
            sys.stderr.write(_entry(what))


@contextmanager
def swallowed(what: str) -> Iterator[None]:
    """Suppress an exception in something that gradbridge can do without, and log it."""
    try:
        yield
    except Exception:
        log_fallback(f"failed at {what}")


@contextmanager
def may_raise(what: str) -> Iterator[None]:
    """As `swallowed`, around a question to the framework or the user's code, which may answer by raising."""
    try:
        yield
    except Exception:
        log_answer(f"raised at {what}")
