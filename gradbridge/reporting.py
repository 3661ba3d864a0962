"""From an assessment to a finished report, by way of the plugins' checks and sinks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, get_args

from gradbridge.analysis.assessment import Assessment
from gradbridge.analysis.findings import FindingWriter, by_severity, softened
from gradbridge.backend import Backend
from gradbridge.errors import UsageError, describe_type
from gradbridge.graph import Graph
from gradbridge.registry import registry
from gradbridge.report import Finding, Report
from gradbridge.vocabulary import Severity


def checked_patterns(ignore: str | Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else (ignore,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UsageError(f"ignore holds a {describe_type(pattern)}. Pass name patterns such as 'head.*'.")
    return patterns


def build_report(backend: Backend, assessment: Assessment, ignore: Sequence[str]) -> Report:
    return Report(
        backend=backend.name,
        framework_version=registry().version(backend) or "unknown",
        parameters=tuple(judgement.verdict() for judgement in assessment.judgements.values()),
        findings=FindingWriter(assessment, backend.hints, ignore).findings(),
        loss=assessment.losses,
        connectivity=assessment.connectivity,
        structural=assessment.structural,
        caveats=tuple(dict.fromkeys(assessment.caveats)),
    )


def publish(report: Report, graph: Graph | None, ignore: Sequence[str]) -> Report:
    """Add the findings of the plugins' checks, and hand the result to their sinks."""
    plugins = registry()
    results = plugins.each_result("gradbridge_check", _checked_findings, report=report, graph=graph)
    if extra := [softened(finding, ignore) for findings in results for finding in findings]:
        report = replace(report, findings=by_severity([*report.findings, *extra]))
    list(plugins.each_result("gradbridge_report", bool, report=report))
    return report


def _checked_findings(result: Any) -> list[Finding]:
    findings = list(result or ())
    for finding in findings:
        if not isinstance(finding, Finding) or finding.severity not in get_args(Severity):
            raise UsageError(f"expected a Finding whose severity is error, warning or note, got {finding!r}")
    return [replace(finding, parameters=tuple(finding.parameters)) for finding in findings]
