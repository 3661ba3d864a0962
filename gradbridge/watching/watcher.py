"""`watch`: hooking each framework when it is imported, and telling each fault once."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import TracebackType

from gradbridge.backend import Backend
from gradbridge.errors import GradbridgeWarning, UsageError, describe_error
from gradbridge.locations import site_of
from gradbridge.registry import registry
from gradbridge.render import text
from gradbridge.report import Finding, Report
from gradbridge.reporting import checked_patterns, publish
from gradbridge.watching.imports import on_import
from gradbridge.watching.monitor import Monitor, StopWatching

DEFAULT_STEPS = 10
SECONDS_BETWEEN_SAVES = 30.0


def watch(*, steps: int = DEFAULT_STEPS, ignore: str | Iterable[str] = (), stop: bool = False) -> Watcher:
    """Observe the gradient calls of the training code in a `with` block, and report to stderr.

    The first `steps` gradient calls are traced in full, and `stop` leaves the block after them.
    `ignore` holds name patterns whose findings become notes.
    """
    return Watcher(steps, ignore, stop)


class Watcher:
    """The result of `watch`. Its public members are `reports` and `ok`."""

    def __init__(
        self,
        steps: int,
        ignore: str | Iterable[str],
        stop: bool,
        save: Callable[[Sequence[Report]], None] | None = None,
    ) -> None:
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise UsageError(f"steps={steps!r} cannot be traced. Pass a whole number of at least 1.")
        self.steps, self.ignore, self.stop = steps, checked_patterns(ignore), stop
        self._save, self._saved_at = save, -SECONDS_BETWEEN_SAVES
        self._monitors: list[Monitor] = []
        self._hooks: ExitStack | None = None
        self._told: dict[object, Finding] = {}
        self._final: list[Report] | None = None

    @property
    def reports(self) -> list[Report]:
        """One report for each framework that made a gradient call, covering the run so far."""
        if self._final is not None:
            return self._final
        return [report for monitor in self._monitors if (report := monitor.report())]

    @property
    def ok(self) -> bool:
        """Whether a gradient call was seen and no problem was found."""
        reports = self.reports
        return bool(reports) and all(report.ok for report in reports)

    def __enter__(self) -> Watcher:
        if self._hooks is not None:
            raise UsageError("A watcher can be entered only once. Call gradbridge.watch() again.")
        hooks = self._hooks = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(hooks)
            for backend in registry().backends.values():
                self._monitors.append(Monitor(backend, self))
                attach = partial(_attach, hooks, backend, self._monitors[-1])
                hooks.enter_context(on_import(backend.modules, attach, partial(self._advise, backend)))
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        with self._warning_on_failure("could not remove its hooks"), suppress(StopWatching):
            if self._hooks is not None:
                self._hooks.close()
        with self._warning_on_failure("could not finish its report"):
            self._final = self.reports
            if not self._is_silent:
                self._final = [publish(report, None, self.ignore) for report in self._final]
                self._checkpoint()
                self._print(self._closing_lines(self._final))
        return isinstance(error, StopWatching) and self.stop

    def warn(self, message: str) -> None:
        try:
            warnings.warn(message, GradbridgeWarning, stacklevel=2)
        except GradbridgeWarning:  # The script turns warnings into errors, but this one must not end it.
            self._print(text.wrapped(f"GradbridgeWarning: {message}", "warning"))

    def announce(self, findings: Sequence[Finding], monitor: Monitor, occasion: str) -> None:
        """Print those problems that have not been told yet."""
        new = {_key(f): f for f in findings if f.severity != "note" and _key(f) not in self._told}
        self._told.update(new)
        if monitor.silent:
            return
        # Saved as the run goes, because a hang, a crash in native code or a kill leaves no chance later.
        if new or monitor.steps == self.steps or time.monotonic() > self._saved_at + SECONDS_BETWEEN_SAVES:
            self._checkpoint()
        if new:
            self._print([text.Line(f"gradbridge, {occasion}:", "aside"), *text.findings_lines(new.values())])

    @property
    def _is_silent(self) -> bool:
        return any(monitor.silent for monitor in self._monitors)

    def _advise(self, backend: Backend, module: str) -> None:
        if backend.import_advice and module == backend.modules[0]:
            self._print(
                text.wrapped(f"gradbridge: {module} cannot be imported. {backend.import_advice}", "hint")
            )

    def _closing_lines(self, reports: Sequence[Report]) -> Iterator[text.Line]:
        if not reports:
            yield from text.wrapped(text.NOTHING_SEEN, "warning")
            return
        yield text.Line("gradbridge, at the end of the run:", "aside")
        standing = {_key(f) for report in reports for f in report.findings if f.severity != "note"}
        for key, finding in self._told.items():
            if key not in standing:
                yield from text.wrapped(
                    f"withdrawn, as later steps showed otherwise: {finding.message}", "ok"
                )
        for report in reports:
            untold = (f for f in report.findings if f.severity == "note" or _key(f) not in self._told)
            yield from text.findings_lines(untold)
            yield from text.summary_lines(report)

    def _checkpoint(self) -> None:
        self._saved_at = time.monotonic()
        if self._save is not None:
            with self._warning_on_failure("could not save its report"):
                self._save(self.reports)

    def _print(self, lines: Iterable[text.Line]) -> None:
        from gradbridge.render import terminal

        with suppress(OSError, ValueError):  # The script may have closed stderr.
            if sys.stderr is not None:
                terminal.write(lines, sys.stderr)

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(f"gradbridge {what}: {describe_error(error)}")


def _attach(hooks: ExitStack, backend: Backend, monitor: Monitor, module: str) -> None:
    with monitor.guard():
        hooks.enter_context(backend.watch(module, monitor))


def _key(finding: Finding) -> object:
    """Equal for two tellings of one fault, though later steps may have cleared some of its parameters."""
    return finding.kind, site_of(finding.location), finding.kind == "rank_mismatch" and finding.parameters
