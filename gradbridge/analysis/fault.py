"""The reason for a verdict, before it is put into words."""

from __future__ import annotations

from typing import NamedTuple

from gradbridge.evidence.location import Location, site_of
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

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for faults that make one finding."""
        return self.kind, site_of(self.scope or self.location), self.likely, self.benign


def sourced(location: Location | None) -> Location | None:
    return location.with_source() if location else None
