"""What a backend's hooks talk to while a script is watched."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gradbridge.analysis.assessment import assess
from gradbridge.analysis.ranks import merge_ranks
from gradbridge.backend import Backend
from gradbridge.evidence import Observation
from gradbridge.report import Report
from gradbridge.reporting import build_report
from gradbridge.watching.ledger import Ledger

if TYPE_CHECKING:
    from gradbridge.watching.watcher import Watcher

CHECK_INTERVAL = 25
MAX_RETRACES = 20
# A parameter that is unused or zero for a while may just wait for the right batch.
PATIENCE_FACTOR = 10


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
        self._trace_until = watcher.steps
        self._retraces = 0
        self._broken = False
        self.steps = 0
        """How many steps have ended."""
        self.silent = False
        """Set it on every rank but the one that should print and save."""

    @property
    def tracing(self) -> bool:
        """Whether the current step should be traced in full."""
        return self.steps < self._trace_until and not self._broken

    @property
    def checking(self) -> bool:
        """Whether the current step's gradient norms are wanted, traced or not."""
        # Two steps in a row, so that both players of an alternating game are seen.
        due = self.steps % CHECK_INTERVAL < 2 or self._ledger.is_unsettled
        return (due or self.tracing) and not self._broken

    @property
    def waiting(self) -> Collection[str]:
        """The parameters that no step has trained yet. Observe them on any step where that is cheap."""
        return self._ledger.waiting

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn a fault inside gradbridge into one warning, and stop observing."""
        try:
            yield
        except Exception as error:
            self._broken = True
            self._watcher.warn(self._backend, error)

    def observe(self, observation: Observation, *, requested: bool = True, scaled: bool = False) -> None:
        """Record what a gradient call showed: its structure, its values or both.

        `requested` says that the call named these parameters, as opposed to reaching whatever it could.
        `scaled` says that a loss scaler is in use, which overflows now and then on purpose.
        """
        with self._lock:
            traced = observation.graph is not None
            worsened = self._ledger.record(assess(observation), traced, requested, scaled, self.steps)
            if worsened and not self.tracing and self._retraces < MAX_RETRACES:
                self._retraces += 1
                self._trace_until = self.steps + 1 + self._watcher.steps

    def raised(self, observation: Observation, error: BaseException) -> None:
        """The framework raised at a gradient call. Shows the diagnosis; the hook then re-raises `error`."""
        with self._lock:
            assessment = assess(observation)
            self._ledger.record(assessment, observation.graph is not None, True, False, self.steps)
            self._watcher.explain(build_report(self._backend, assessment, self._watcher.ignore), error, self)

    def optimizer(self, names: Collection[str], *, stepped: bool) -> None:
        """An optimizer holds these parameters, and has just updated them if `stepped`."""
        with self._lock:
            self._ledger.hold(names, stepped, self.steps)

    def compare_ranks(self, observation: Observation, exchange: Callable[[str], Sequence[str]]) -> None:
        """Before a distributed backward pass, report at once if the ranks reach different parameters."""
        own = build_report(self._backend, assess(observation), self._watcher.ignore)
        self._note_mismatches([Report.from_json(text) for text in exchange(own.to_json())])

    def compare_replicas(self, observations: Sequence[Observation]) -> None:
        """As `compare_ranks`, for replicas that run in this process."""
        ignore = self._watcher.ignore
        self._note_mismatches([build_report(self._backend, assess(each), ignore) for each in observations])

    def step(self) -> None:
        """End a step. Call it outside `guard`, where an exception may pass: `--stop` ends the script here."""
        with self._lock:
            due = self.checking
            self.steps += 1
            if due:
                with self.guard():
                    self._announce()
        if self._watcher.stop and self.steps >= self._watcher.steps:
            raise StopWatching

    def _note_mismatches(self, reports: Sequence[Report]) -> None:
        merged = merge_ranks(reports, self._backend.hints, self._watcher.ignore)
        findings = [finding for finding in merged.findings if finding.kind == "rank_mismatch"]
        with self._lock:
            self._ledger.mismatches.update({finding.parameters: finding for finding in findings})
            self._watcher.announce(findings, self)

    def _announce(self) -> None:
        window = self._watcher.steps
        assessment = self._ledger.known(self.steps, window, window * PATIENCE_FACTOR)
        if assessment is not None:
            self._watcher.announce(
                build_report(self._backend, assessment, self._watcher.ignore).findings, self
            )
