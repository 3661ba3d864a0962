"""From an assessment to a finished report, by way of the plugins' checks and sinks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, get_args

from gradbridge.analysis.assessment import Assessment
from gradbridge.analysis.excuses import Excuses
from gradbridge.analysis.findings import FindingWriter, by_severity
from gradbridge.contract.backend import Backend
from gradbridge.contract.registry import registry
from gradbridge.errors import UsageError, describe_type
from gradbridge.evidence.graph import Graph
from gradbridge.evidence.vocabulary import Severity
from gradbridge.report import Finding, Report
from gradbridge.wording.catalogue import KINDS


def checked_excuses(ignore: str | Iterable[str], allow: str | Iterable[str]) -> Excuses:
    excuses = Excuses(
        _texts("ignore", ignore, "name patterns such as 'head.*'"),
        _texts("allow", allow, "kinds of finding such as 'zeroed'"),
    )
    for kind in excuses.allow:
        if kind == "not_observed":
            raise UsageError("not_observed cannot be allowed: it says that gradbridge did not look.")
        # A plugin's check may find kinds of its own.
        if kind not in KINDS and not registry().manager.hook.gradbridge_check.get_hookimpls():
            raise unknown_kind(kind)
    return excuses


def unknown_kind(kind: str) -> UsageError:
    close = difflib.get_close_matches(kind, KINDS, n=1)
    advice = f"Did you mean {close[0]}?" if close else f"The kinds are {', '.join(KINDS)}."
    return UsageError(f"There is no kind of finding named {kind!r}. {advice}")


def _texts(argument: str, given: str | Iterable[str], wanted: str) -> tuple[str, ...]:
    texts = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(f"{argument} holds a {describe_type(text)}. Pass {wanted}.")
    return texts


def build_report(backend: Backend, assessment: Assessment, excuses: Excuses) -> Report:
    return Report(
        backend=backend.name,
        framework_version=registry().version(backend) or "unknown",
        parameters=tuple(judgement.verdict() for judgement in assessment.judgements.values()),
        findings=FindingWriter(assessment, backend.hints, excuses).findings(),
        loss=assessment.losses,
        connectivity=assessment.connectivity,
        structural=assessment.structural,
        caveats=tuple(dict.fromkeys(assessment.caveats)),
    )


def publish(report: Report, graph: Graph | None, excuses: Excuses) -> Report:
    """Add the findings of the plugins' checks, and hand the result to their sinks."""
    plugins = registry()
    results = plugins.each_result("gradbridge_check", _checked_findings, report=report, graph=graph)
    if extra := [excuses.softened(finding) for findings in results for finding in findings]:
        report = replace(report, findings=by_severity([*report.findings, *extra]))
    list(plugins.each_result("gradbridge_report", bool, report=report))
    return report


def _checked_findings(result: Any) -> list[Finding]:
    findings = list(result or ())
    for finding in findings:
        if not isinstance(finding, Finding) or finding.severity not in get_args(Severity):
            raise UsageError(f"expected a Finding whose severity is error, warning or note, got {finding!r}")
    return [replace(finding, parameters=tuple(finding.parameters)) for finding in findings]
