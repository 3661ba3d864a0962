"""One backend's reports during a watch: the findings that are told early, and the closing one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradbridge.analysis.assessment import Assessment
from gradbridge.analysis.findings import by_severity
from gradbridge.analysis.ranks import merge_ranks
from gradbridge.contract.backend import Backend
from gradbridge.contract.watching import Monitor
from gradbridge.publishing import build_report
from gradbridge.report import Finding, Report
from gradbridge.verifying.verifier import Verifier
from gradbridge.watching import outcome
from gradbridge.watching.announcer import Announcer
from gradbridge.watching.options import Options
from gradbridge.watching.record import MAX_CAVEATS, Record
from gradbridge.watching.summary import coverage, not_observed
from gradbridge.wording.names import counted


class Reporter:
    def __init__(
        self, backend: Backend, options: Options, announcer: Announcer, record: Record, monitor: Monitor
    ) -> None:
        self._backend, self._options, self._announcer = backend, options, announcer
        self._record, self._monitor = record, monitor
        self.verifier = Verifier(options.verify)
        self._mismatches: dict[tuple[str, ...], Finding] = {}
        self._caveats: dict[str, None] = {}

    def caveat(self, sentence: str) -> None:
        if len(self._caveats) < MAX_CAVEATS:
            self._caveats[sentence] = None

    def report_of(self, assessment: Assessment) -> Report:
        return build_report(self._backend, assessment, self._options.excuses)

    def report(self, is_complete: bool, breakdown: str | None) -> Report | None:
        record, steps = self._record, self._monitor.steps
        report = self.report_of(outcome.final(record, steps, is_complete))
        unobserved = not_observed(breakdown, steps, bool(report.parameters))
        findings = by_severity([*self._mismatches.values(), *self._with_rules(report.findings), *unobserved])
        if not report.parameters and not findings:
            return None
        summary = () if unobserved else coverage(record, steps)
        return replace(
            report,
            findings=findings,
            caveats=tuple(
                dict.fromkeys([*report.caveats, *self._caveats, *self.verifier.caveats(), *summary])
            ),
            structural=report.structural and bool(report.parameters),
            history=tuple(record.history.samples),
        )

    def announce_certain(self) -> None:
        steps = self._monitor.steps
        known = outcome.so_far(self._record, steps)
        findings = self._with_rules(self.report_of(known).findings if known else ())
        self._announce(findings, f"after {counted(steps, 'step')}")

    def announce_failure(self, found: Assessment, error: BaseException) -> None:
        step = self._monitor.steps + 1
        found.judgements = {name: judgement.dated(step) for name, judgement in found.judgements.items()}
        self._announce(self.report_of(found).findings, f"the diagnosis of this {type(error).__name__}")

    def compare(self, reports: Sequence[Report]) -> None:
        """Each is of one rank or replica, in the current step."""
        merged = merge_ranks(reports, self._backend.hints, self._options.excuses)
        findings = [finding for finding in merged.findings if finding.kind == "rank_mismatch"]
        self._mismatches.update({finding.parameters: finding for finding in findings})
        self._announce(findings, f"in step {self._monitor.steps + 1}")

    def _with_rules(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        return by_severity(map(self._options.excuses.softened, self.verifier.merged(findings)))

    def _announce(self, findings: Sequence[Finding], occasion: str) -> None:
        monitor = self._monitor
        self._announcer.announce(
            findings, occasion, monitor.silent, save=monitor.steps == self._options.steps
        )
