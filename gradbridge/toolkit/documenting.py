"""Letting `help()` show the text beneath a field or a type alias, which Python drops when it compiles."""

from __future__ import annotations

import inspect
import re
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

# Parsing the sources would add to every start, and patterns are enough for formatted code.
_TEXT = r' *"""((?s:.*?))"""'
_FIELD = re.compile(rf"^(?: {{4}}| {{8}}self\.)([a-z]\w*: .+|[A-Z]+ = .+)\n(?:{_TEXT})?", re.MULTILINE)


def document_exports(module: str, homes_of_aliases: Iterable[str]) -> None:
    """Complete the help of each name in a module's `__all__`. The module's own help gains the aliases."""
    face, source_of = sys.modules[module], cache(_source_of)
    aliases = "".join(map(source_of, homes_of_aliases))
    for name in face.__all__:
        value = getattr(face, name)
        if inspect.isclass(value) and value.__name__ == name:
            fields = _fields(name, source_of(value.__module__))
            value.__doc__ = "\n\n".join([inspect.cleandoc(value.__doc__ or ""), *fields])
        elif found := re.search(rf"\n({name} = .*\n(?:[ \]].*\n)*){_TEXT}", aliases):
            face.__doc__ = f"{face.__doc__}\n\n{name}: {found[2].strip()}"
            with suppress(AttributeError):  # Only the aliases of `typing` take a text of their own.
                value.__doc__ = f"{found[1]}\n{found[2]}"


def _source_of(module: str) -> str:
    with suppress(OSError, ValueError):  # An installation may lack its sources.
        return Path(sys.modules[module].__file__ or "").read_text("utf-8")
    return ""


def _fields(kind: str, source: str) -> list[str]:
    body = re.search(rf"\nclass {kind}\b.*\n(?:{_TEXT}\n)?((?: .*\n|\n)*)", source)
    fields = _FIELD.findall(body[2]) if body else []
    return [f"{line}\n{textwrap.indent(inspect.cleandoc(text), '    ')}".rstrip() for line, text in fields]
