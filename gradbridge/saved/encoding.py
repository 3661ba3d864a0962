"""A report as strict JSON data. Keys may be added here, and never changed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradbridge.evidence.location import Location
from gradbridge.evidence.measurements import Gradient
from gradbridge.report import Finding, Report, Sample, Step, Verdict

SCHEMA_VERSION = 1


def encode_run(reports: Sequence[Report]) -> dict[str, Any]:
    return {"schema": SCHEMA_VERSION, "reports": [encode_report(report) for report in reports]}


def encode_report(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA_VERSION,
        "backend": report.backend,
        "framework_version": report.framework_version,
        "ok": report.ok,
        "structural": report.structural,
        "loss": _numbers(report.loss),
        "parameters": [_verdict(verdict) for verdict in report.parameters],
        "connectivity": {term: dict(row) for term, row in report.connectivity.items()},
        "findings": [_finding(finding) for finding in report.findings],
        "caveats": list(report.caveats),
        "history": [_sample(sample) for sample in report.history],
    }


def _number(value: float) -> float | str:
    if math.isfinite(value):
        return float(value)
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _numbers(values: Mapping[str, float]) -> dict[str, float | str]:
    return {name: _number(value) for name, value in values.items()}


def _sample(sample: Sample) -> dict[str, Any]:
    return {
        "step": sample.step,
        "loss": None if sample.loss is None else _number(sample.loss),
        "gradient_norms": _numbers(sample.gradient_norms),
        "weight_norms": _numbers(sample.weight_norms),
        "update_sizes": _numbers(sample.update_sizes),
    }


def _location(location: Location | None) -> dict[str, Any] | None:
    if location is None:
        return None
    fields = {**location._asdict(), "library": _location(location.library)}
    return {key: value for key, value in fields.items() if value is not None}


def _gradient(gradient: Gradient | None) -> dict[str, Any] | None:
    if gradient is None:
        return None
    repeats = {"duplicate_indices": True} if gradient.duplicate_indices else {}
    return {"form": gradient.form, "norm": _number(gradient.norm), **repeats}


def _verdict(verdict: Verdict) -> dict[str, Any]:
    return {
        **verdict._asdict(),
        "shape": [None if size is None else int(size) for size in verdict.shape],
        "location": _location(verdict.location),
        "gradient": _gradient(verdict.gradient),
    }


def _step(step: Step) -> dict[str, Any]:
    return {**step._asdict(), "location": _location(step.location)}


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        **vars(finding),
        "location": _location(finding.location),
        "parameters": list(finding.parameters),
        "related": [_step(step) for step in finding.related],
        "path": [_step(step) for step in finding.path],
    }
