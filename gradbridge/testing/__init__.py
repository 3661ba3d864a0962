"""Guarding a model in a test suite, and checking a backend against the contract."""

from __future__ import annotations

from typing import Any

from gradbridge.diagnosis.examination import diagnose
from gradbridge.report import Report
from gradbridge.testing.blocks import Blocks, Mistake, Route, Training
from gradbridge.testing.conformance import Check, conformance_checks

__all__ = ["Blocks", "Check", "Mistake", "Route", "Training", "assert_gradients_flow", "conformance_checks"]


def assert_gradients_flow(loss: Any, params: Any, *args: Any, **options: Any) -> Report:
    """Fail, with the report as the message, unless `diagnose` finds nothing above a note.

    It takes the arguments of `diagnose`, and returns the report.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    report = diagnose(loss, params, *args, **options)
    if not report.ok:
        raise AssertionError(f"gradients do not flow\n\n{report}")
    return report
