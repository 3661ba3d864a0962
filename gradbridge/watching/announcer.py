"""What a watch prints, warns and saves. Each fault is told once when it is known, and again at the end."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from gradbridge.debug import log_fallback
from gradbridge.errors import GradbridgeWarning, describe_error
from gradbridge.evidence.location import site_of
from gradbridge.render import terminal, text
from gradbridge.report import Finding, Report

# With nothing new to tell, the report is saved whenever the run has grown by this factor.
_SAVE_GROWTH = 1.5
Sink = Callable[[Sequence[Report]], None]


class Announcer:
    def __init__(self, save: Callable[[], None] | None, show: Sink | None = None) -> None:
        """`show` takes the place of printing the final reports."""
        self._show = show
        self._save, self._saved_at = save, 0
        self._told: dict[object, Finding] = {}

    def announce(self, findings: Sequence[Finding], occasion: str, silent: bool, steps: int) -> None:
        """Print those problems that have not been told yet."""
        new = {_key(f): f for f in findings if f.severity != "note" and _key(f) not in self._told}
        self._told.update(new)
        if silent:
            return
        # Saved as the run goes, because a hang, a crash in native code or a kill leaves no chance later.
        if new or steps >= _SAVE_GROWTH * self._saved_at:
            self._saved_at = steps
            self._checkpoint()
        if new:
            self.print([text.Line(f"gradbridge, {occasion}:", "aside"), *text.findings_lines(new.values())])

    def close(self, reports: Sequence[Report], otherwise: Iterable[str]) -> None:
        """`otherwise` says why there is no report."""
        self._checkpoint()
        if reports:
            self.print(self._closing_lines(reports))
            if self._show is not None:
                self._show(reports)
        else:
            self.print(line for sentence in otherwise for line in text.wrapped(sentence, "warning"))

    def print(self, lines: Iterable[text.Line]) -> None:
        with suppress(OSError, ValueError):  # The script may have closed stderr.
            if sys.stderr is not None:
                terminal.write(lines, sys.stderr)

    def warn(self, message: str) -> None:
        try:
            warnings.warn(message, GradbridgeWarning, stacklevel=2)
        except GradbridgeWarning:  # The script turns warnings into errors, but this one must not end it.
            self.print(text.wrapped(f"GradbridgeWarning: {message}", "warning"))

    @contextmanager
    def warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fallback(what)
            self.warn(f"gradbridge {what}: {describe_error(error)}")

    def _closing_lines(self, reports: Sequence[Report]) -> Iterator[text.Line]:
        yield text.Line("gradbridge, at the end of the run:", "aside")
        standing = {_key(f) for report in reports for f in report.findings if f.severity != "note"}
        for key, finding in self._told.items():
            if key not in standing:
                yield from text.wrapped(
                    f"withdrawn, as later steps showed otherwise: {finding.message}", "ok"
                )
        for report in reports if self._show is None else ():
            yield from text.report_lines(report)

    def _checkpoint(self) -> None:
        if self._save is not None:
            with self.warning_on_failure("could not save its report"):
                self._save()


def _key(finding: Finding) -> object:
    """Equal for two tellings of one fault, though later steps may have cleared some of its parameters."""
    return finding.kind, site_of(finding.location), finding.kind == "rank_mismatch" and finding.parameters
