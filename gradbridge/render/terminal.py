"""Writing lines to a terminal, a pipe or a file."""

from __future__ import annotations

import os
import random
import sys
from collections.abc import Iterable
from typing import IO

from gradbridge.render.text import Line

# Importing rich draws from Python's global generator, which the user's training goes on to use.
_generator = random.getstate()
from rich.console import Console  # noqa: E402
from rich.text import Text  # noqa: E402

random.setstate(_generator)

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "ok": "green",
    "place": "blue",
    "source": "bold",
    "hint": "green",
    "aside": "dim",
}


def write(lines: Iterable[Line], file: IO[str] | None = None) -> None:
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    text = Text()
    for line in lines:
        encodable = line.text.encode(encoding, "backslashreplace").decode(encoding)
        text.append(encodable, _STYLES.get(line.style))
        text.append("\n")
    # rich keeps bold and dim under NO_COLOR, and takes a notebook for a terminal.
    styled = not os.environ.get("NO_COLOR")
    console = Console(file=file, force_jupyter=False, color_system="auto" if styled else None)
    console.print(text, end="", soft_wrap=True)
