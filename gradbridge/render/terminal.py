"""Writing lines to a terminal, a pipe or a file."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import IO

from gradbridge.render.text import Line, visible

# ANSI codes: 1 is bold, 2 is dim, and 31 to 36 are colours.
_STYLES = {
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "ok": "32",
    "place": "34",
    "source": "1",
    "hint": "32",
    "aside": "2",
}


def write(lines: Iterable[Line], file: IO[str] | None = None) -> None:
    file = file or sys.stdout
    styles = _STYLES if _takes_colour(file) else {}
    text = "".join(
        f"\x1b[{styles[style]}m{visible(words)}\x1b[0m\n" if style in styles else f"{visible(words)}\n"
        for words, style in lines
    )
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=file, flush=True)


def _takes_colour(file: IO[str]) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    # The old console of Windows would print the codes. Its successors announce themselves.
    if sys.platform == "win32" and not os.environ.keys() & {"WT_SESSION", "TERM_PROGRAM", "TERM"}:
        return False
    return hasattr(file, "isatty") and file.isatty()  # A script's own logger may stand in for stderr.
