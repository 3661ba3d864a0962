"""The reason for a verdict, before it is put into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradbridge.evidence.location import Location, site_of
from gradbridge.evidence.vocabulary import Severity
from gradbridge.report import Step


class Fault(NamedTuple):
    kind: str
    op: str | None = None
    location: Location | None = None
    detail: str | None = None
    hint: str | None = None
    scope: Location | None = None
    likely: bool = False
    benign: bool = False
    related: tuple[Step, ...] = ()
    path: tuple[Step, ...] = ()
    step: int | None = None
    aside: str = ""
    """A sentence that follows the detail."""
    inherited: Literal["parameter", "input"] | None = None
    """The NaN was already in this when the pass began, so `location` only reads it."""
    zero_term: Literal["reached", "weighted"] | None = None
    """The zeros come from a summand of the loss that has reached 0, or is multiplied by 0."""

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for faults that make one finding."""
        return self.kind, site_of(self.scope or self.location), self.likely, self.benign


class Conclusion(NamedTuple):
    """A fault that is no parameter's status: the gradient arrives, and something else is wrong."""

    fault: Fault
    parameters: Sequence[str]
    severity: Severity | None = None
    """None for that of its kind."""


def sourced(location: Location | None) -> Location | None:
    return location.with_source() if location else None
