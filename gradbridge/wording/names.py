"""Short descriptions of many parameters."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

MAX_LISTED = 4
_SEPARATOR = re.compile(r"[./]")


def module_prefixes(name: str) -> list[str]:
    """The enclosing modules, outermost first, each with its separator: "a.", "a.b." for "a.b.c"."""
    return [name[: match.end()] for match in _SEPARATOR.finditer(name)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded_count(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= size:
            return f"{count / size:.1f}{unit} values" if count < 10**18 else "very many values"
    return counted(count, "value")


class NameSummary:
    def __init__(self, shapes: Mapping[str, Sequence[int | None]]) -> None:
        self.shapes = shapes

    @cached_property
    def _members(self) -> Counter[str]:
        return Counter(prefix for name in self.shapes for prefix in module_prefixes(name))

    def describe(self, names: Sequence[str]) -> str:
        """As in "4 parameters: encoder.* (1.2M values)"."""
        shapes = [self.shapes.get(name, (None,)) for name in names]
        total = sum(math.prod(size or 0 for size in shape) for shape in shapes)
        size = "" if any(None in shape for shape in shapes) else f" ({rounded_count(total)})"
        return f"{counted(len(names), 'parameter')}: {self.patterns(names)}{size}"

    def patterns(self, names: Sequence[str]) -> str:
        """The names, with a module that is affected as a whole folded into `module.*`."""
        affected = Counter(prefix for name in names for prefix in module_prefixes(name))
        whole = {prefix for prefix, count in affected.items() if 1 < count == self._members[prefix]}
        folded = Counter(next((f"{p}*" for p in module_prefixes(name) if p in whole), name) for name in names)
        # Variables that are made in a loop differ only by name, so up to twice as many are spelled out.
        if len(folded) <= 2 * MAX_LISTED:
            return ", ".join(folded)
        listed = list(folded)[:MAX_LISTED]
        return f"{', '.join(listed)} and {len(names) - sum(folded[pattern] for pattern in listed):,} more"
