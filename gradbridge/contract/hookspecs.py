"""The extension points. An implementation may leave out arguments that it does not need.

Implementations are called in pluggy's order: the plugin registered last comes first, and `tryfirst`,
`trylast` and wrappers have their usual effect. A check, a sink or a step hook that raises costs one warning.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

if TYPE_CHECKING:
    from gradbridge.contract.arithmetic import Arithmetic
    from gradbridge.contract.backend import Backend
    from gradbridge.contract.dense import DenseRequest
    from gradbridge.evidence.graph import Graph
    from gradbridge.evidence.vocabulary import Severity
    from gradbridge.report import Finding, Report, Sample

PROJECT = "gradbridge"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a function as a hook implementation. It takes pluggy's `tryfirst`, `trylast` and `wrapper`.

The hooks are gradbridge_backend, _densify, _arithmetic, _check, _kinds, _step and _report.
`help("gradbridge.contract.hookspecs")` describes each.
"""


class Explanation(NamedTuple):
    """What `gradbridge explain` says of a plugin's kind of finding.

    meaning: what such a finding tells, in a sentence or two.
    intended: when it is no fault.
    hint: what to do about it.
    severity: the one that it usually has.
    """

    meaning: str
    intended: str = ""
    hint: str = ""
    severity: Severity = "warning"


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

    `graph` is None when the report sums up a watched run or several ranks. A wrapper gets, and returns, a
    list with one list of findings for each check.
    """


@hookspec
def gradbridge_kinds() -> Mapping[str, Explanation] | None:
    """Describe the kinds of finding that your check makes, for `gradbridge explain` and `allow`."""


@hookspec
def gradbridge_step(sample: Sample) -> None:
    """Receive each measured step of a watched run as it is measured, also those that the history drops."""


@hookspec
def gradbridge_report(report: Report) -> None:
    """Receive each finished report: one for each `diagnose`, and one for each backend when a watch ends."""
