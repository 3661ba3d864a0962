"""What the kit's checks and stories assert with."""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

from gradbridge.report import Finding, Verdict
from gradbridge.testing.blocks import Operation


def is_blamed_on(subject: Verdict | Finding, block: Operation) -> bool:
    """Whether a verdict or finding names a line of a block's function."""
    return subject.location is not None and subject.location[:2] in _lines(block.__code__)


def _lines(code: CodeType) -> set[tuple[str, int | None]]:
    own = {(code.co_filename, line) for _, line in dis.findlinestarts(code)}
    return own.union(*(_lines(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def require(condition: object, expected: str, found: object) -> None:
    if not condition:
        raise AssertionError(f"expected {expected}, but got:\n{found}")


@contextmanager
def raises(kind: type[BaseException], expected: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise AssertionError(f"expected {expected}, but nothing was raised")


def steps_of(finding: Finding) -> range:
    """The steps in one of which the fault is said to have begun."""
    if finding.step is not None:
        return range(finding.step, finding.step + 1)
    found = re.search(r"one of the steps (\d+) to (\d+)", finding.detail.replace(",", ""))
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)
