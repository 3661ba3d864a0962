"""A place in the source."""

from __future__ import annotations

import linecache
import re
import sys
from typing import NamedTuple


class Location(NamedTuple):
    """The innermost frame of user code.

    `library` is the frame of the operation itself when that lies deeper, inside an installed library.
    `module` is the path of the model's submodule that was running.
    """

    file: str
    line: int
    function: str | None = None
    library: Location | None = None
    module: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        cell = cell_of(self.file)
        return f"cell {cell}, line {self.line}" if cell else f"{self.file}:{self.line}"

    @property
    def site(self) -> tuple[object, ...]:
        """Equal for all that happens on one line, whichever layer runs it."""
        return self.file, self.line, self.library and self.library.site

    @property
    def text(self) -> str:
        """The line itself, or "" if it cannot be read."""
        return self.source or linecache.getline(self.file, self.line).strip()

    def with_source(self) -> Location:
        """A copy that holds the text of its line, so that a saved report can show it."""
        return self._replace(source=self.text or None, library=self.library and self.library.with_source())


def cell_of(file: str) -> int | None:
    """The number of the cell that the running IPython has compiled under this name."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    label = shell and shell.compile.format_code_name(file)
    number = label and re.search(r"\d+", label[1])
    return int(number[0]) if number else None


def site_of(location: Location | None) -> tuple[object, ...] | None:
    """A location's `site`, or None for none."""
    return location.site if location else None
