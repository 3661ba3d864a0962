"""The extension points. An implementation may leave out arguments that it does not need."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from gradbridge.contract.arithmetic import Arithmetic
    from gradbridge.contract.backend import Backend
    from gradbridge.contract.dense import DenseRequest
    from gradbridge.evidence.graph import Graph
    from gradbridge.report import Finding, Report, Sample

PROJECT = "gradbridge"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def gradbridge_backend() -> Backend | Iterable[Backend] | None:
    """Offer a backend, or several. Called when the plugin is loaded; must not import a framework."""


@hookspec(firstresult=True)
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    """Return the dense form of `gradient`, or None if its type is not yours.

    Called for each value that is not a plain dict, list or tuple. The plugin registered last is asked
    first, and the first answer wins. Call `request.reserve` before you allocate.
    """


@hookspec(firstresult=True)
def gradbridge_arithmetic(gradient: Any) -> Arithmetic | None:
    """Return what can coalesce, measure and clip values of this type, or None if the type is not yours.

    Return the same object each time. A type that has only a densifier is made dense for that work.
    """


@hookspec
def gradbridge_check(report: Report, graph: Graph | None) -> Iterable[Finding] | None:
    """Return further findings for a report that holds the built-in ones.

    `graph` is None when the report sums up a watched run or several ranks.
    """


@hookspec
def gradbridge_step(sample: Sample) -> None:
    """Receive each measured step of a watched run as it is measured, also those that the history drops."""


@hookspec
def gradbridge_report(report: Report) -> None:
    """Receive each finished report: one for each `diagnose`, and one for each backend when a watch ends."""
