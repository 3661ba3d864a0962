"""What a backend's hooks talk to while a script is watched."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.analysis.findings import by_severity
from gradbridge.analysis.ranks import merge_ranks
from gradbridge.contract.backend import Backend
from gradbridge.debug import log_fallback
from gradbridge.errors import describe_error
from gradbridge.evidence.observation import Observation
from gradbridge.publishing import build_report
from gradbridge.report import Finding, Report
from gradbridge.toolkit.pause import paused
from gradbridge.watching.ledger import Ledger
from gradbridge.wording.catalogue import KINDS
from gradbridge.wording.names import counted

if TYPE_CHECKING:
    from gradbridge.watching.watcher import Watcher

# Primes, so that the checks meet every phase of an alternating schedule.
EARLY_INTERVAL, LATE_INTERVAL, EARLY_STEPS = 7, 29, 200
MAX_RETRACES = 20
MAX_CAVEATS = 20
# A parameter that is unused or zero for this many steps may still be waiting for the right batch.
PATIENCE = 100


class StopWatching(BaseException):
    """Ends the script after the traced steps. No `except Exception` in the script catches it."""


class Monitor:
    """One backend's share of a watched run. A step is one gradient call on the model's parameters.

    The hooks trace while `tracing` is true, take only norms when `checking` is, and otherwise do nothing
    but call `step`. They wrap their own work, never the user's, in `guard`. Names must stay the same
    throughout the run, and differ between models.
    """

    def __init__(self, backend: Backend, watcher: Watcher) -> None:
        self._backend, self._watcher = backend, watcher
        self._ledger = Ledger()
        self._lock = threading.RLock()
        self._window = self._trace_until = watcher.steps
        self._retraces = 0
        self._undecided = False
        self._observed = False
        self._spoiled_since: int | None = None
        self._breakdown: str | None = None
        self._caveats: dict[str, None] = {}
        self.eager = watcher.eager
        """Whether the user asks for compilation to be switched off, so that every finding has a line."""
        self.steps = 0
        """How many steps have ended."""
        self.saw_call = False
        self.silent = False
        """Set it on every rank but the one that should print and save."""

    @property
    def paused(self) -> bool:
        """Whether this thread is inside `diagnose`, or observing has broken down. Calls are ignored then."""
        return bool(paused or self._breakdown)

    @property
    def tracing(self) -> bool:
        """Whether the current step should be traced in full."""
        return self.steps < self._trace_until and not self.paused

    @property
    def checking(self) -> bool:
        """Whether the current step's gradient norms are wanted, traced or not."""
        steps = self.steps
        periodic = steps % (EARLY_INTERVAL if steps < EARLY_STEPS else LATE_INTERVAL) == 0
        return (periodic or self._undecided or steps < self._trace_until) and not self.paused

    @property
    def waiting(self) -> Collection[str]:
        """The parameters that no step has trained yet. Observe them on any step where that is cheap."""
        with self._lock:
            return frozenset(self._ledger.waiting)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn a fault inside gradbridge into one warning, and stop observing."""
        try:
            yield
        except Exception as error:
            log_fallback(f"{self._backend.name} is no longer observed")
            if self._breakdown is None:
                self._breakdown = (
                    f"gradbridge stopped observing {self._backend.name} after {counted(self.steps, 'step')}, "
                    f"and training goes on: {describe_error(error)}"
                )
                self._watcher.warn(self._breakdown)

    def observe(self, observation: Observation, *, requested: bool = True, scaled: bool = False) -> None:
        """Record what a gradient call showed: its structure, its values or both.

        `requested` says that the call named these parameters, as opposed to reaching whatever it could.
        `scaled` says that a loss scaler is in use, which overflows now and then on purpose.
        """
        if self.paused:
            return
        with self._lock:
            self._observed = True
            traced = observation.graph is not None
            if self._ledger.record(assess(observation), traced=traced, requested=requested, scaled=scaled):
                self._retrace()
            self._spoiled_since = (self._spoiled_since or self.steps + 1) if self._ledger.spoiled else None

    def raised(self, observation: Observation, error: BaseException) -> None:
        """The framework raised at a gradient call. Shows the diagnosis; the hook then re-raises `error`."""
        if self.paused:
            return
        with self._lock:
            assessment = assess(observation)
            self._ledger.record_failure(assessment)
            reason = f"the diagnosis of this {type(error).__name__}"
            self._watcher.announce(self._report(assessment).findings, self, reason)

    def optimizer(self, names: Collection[str], *, stepped: bool) -> None:
        """An optimizer holds these parameters, and has just updated them if `stepped`."""
        with self._lock:
            if self._ledger.hold(names, stepped):
                self._retrace()

    def fixed(self, names: Collection[str]) -> None:
        """The script shows that these are not meant to learn by gradient, so no optimizer need hold them."""
        with self._lock:
            self._ledger.fixed.update(names)

    def inputs(self, names: Collection[str]) -> None:
        """These are data whose gradient the script wants, as an attack does. They belong in no optimizer."""
        with self._lock:
            self._ledger.inputs.update(names)

    def pass_over(self) -> None:
        """A gradient call is no step, such as one inside a forward pass or a dry run."""
        self.saw_call = True

    def caveat(self, sentence: str) -> None:
        """Have the summary say, once, what was not looked at."""
        with self._lock:
            if len(self._caveats) < MAX_CAVEATS:
                self._caveats[sentence] = None

    def compare_ranks(self, observation: Observation, exchange: Callable[[str], Sequence[str]]) -> None:
        """Before a distributed backward pass, report at once if the ranks reach different parameters."""
        own = self._report(assess(observation))
        self._note_mismatches([Report.from_json(text) for text in exchange(own.to_json())])

    def compare_replicas(self, observations: Sequence[Observation]) -> None:
        """As `compare_ranks`, for replicas that run in this process."""
        self._note_mismatches([self._report(assess(observation)) for observation in observations])

    def step(self) -> None:
        """End a step. Call it outside `guard`, where an exception may pass: `--stop` ends the script here."""
        if paused:
            return
        with self._lock:
            self.steps += 1
            if (self._observed or self.steps == self._window) and not self._breakdown:
                self._observed = False
                with self.guard():
                    self._review()
        if self._watcher.stop and self.steps >= self._window:
            raise StopWatching

    def report(self) -> Report | None:
        """The verdicts of the run so far, or None if it has had no gradient call."""
        with self._lock:
            unobserved = self._unobserved()
            if not self._ledger.entries and not self._ledger.mismatches and not unobserved:
                return None
            report = self._report(self._ledger.final())
            findings = by_severity([*self._ledger.mismatches.values(), *report.findings, *unobserved])
        is_judged = self.steps and not unobserved
        summary = f"Judged over {counted(self.steps, 'step')}." if is_judged else None
        is_spoiled = self._spoiled_since and any(
            verdict.status == "nonfinite" for verdict in report.parameters
        )
        onset = f"NaN or Inf was first seen in step {self._spoiled_since}." if is_spoiled else None
        caveats = tuple(dict.fromkeys(filter(None, [*report.caveats, *self._caveats, onset, summary])))
        return replace(
            report,
            findings=findings,
            caveats=caveats,
            structural=report.structural and bool(report.parameters),
        )

    def _unobserved(self) -> list[Finding]:
        why = self._breakdown
        if why is None and self.steps and not self._ledger.entries:
            why = f"It saw {counted(self.steps, 'gradient call')}, and could examine none."
        kind = KINDS["not_observed"]
        return [Finding("not_observed", kind.severity, kind.headline, kind.hint, detail=why)] if why else []

    def _report(self, assessment: Assessment) -> Report:
        return build_report(self._backend, assessment, self._watcher.excuses)

    def _retrace(self) -> None:
        if self.steps >= self._trace_until and self._retraces < MAX_RETRACES:
            self._retraces += 1
            self._trace_until = self.steps + 1 + self._watcher.steps

    def _note_mismatches(self, reports: Sequence[Report]) -> None:
        merged = merge_ranks(reports, self._backend.hints, self._watcher.excuses)
        findings = [finding for finding in merged.findings if finding.kind == "rank_mismatch"]
        with self._lock:
            self._ledger.mismatches.update({finding.parameters: finding for finding in findings})
            self._watcher.announce(findings, self, f"in step {self.steps + 1}")

    def _review(self) -> None:
        ledger = self._ledger
        if self.steps == self._window < PATIENCE and ledger.awaits_a_turn:
            self._window = self._trace_until = self.steps + 1
        window_over = self.steps >= max(self._window, self._trace_until)
        patience_over = window_over and self.steps >= PATIENCE
        self._undecided = ledger.has_open_relapse or (bool(ledger.waiting) and not patience_over)
        known = ledger.known(window_over, patience_over)
        is_last = self._watcher.stop and self.steps >= self._window  # The closing summary comes next.
        findings = self._report(known).findings if known and not is_last else ()
        self._watcher.announce(findings, self, f"after {counted(self.steps, 'step')}")
