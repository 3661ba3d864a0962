"""`watch`: hooking each framework when it is imported, and telling each fault once."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import TracebackType

from gradbridge.contract.backend import Backend
from gradbridge.contract.registry import registry, too_old
from gradbridge.debug import log_fallback
from gradbridge.errors import GradbridgeWarning, UsageError, describe_error
from gradbridge.evidence.location import site_of
from gradbridge.publishing import checked_excuses, publish
from gradbridge.render import terminal, text
from gradbridge.report import Finding, Report
from gradbridge.toolkit.frames import hide_frames
from gradbridge.toolkit.imports import on_import
from gradbridge.toolkit.locator import counted_as_source
from gradbridge.watching.monitor import Monitor, StopWatching

DEFAULT_STEPS = 10
SECONDS_BETWEEN_SAVES = 30.0
Path = str | os.PathLike[str]


def watch(
    *,
    steps: int = DEFAULT_STEPS,
    ignore: str | Iterable[str] = (),
    stop: bool = False,
    eager: bool = False,
    allow: str | Iterable[str] = (),
    source: Path | Iterable[Path] = (),
) -> Watcher:
    """Observe the gradient calls of the training code in a `with` block, and report to stderr.

    The first `steps` gradient calls are traced in full, and `stop` leaves the block after them.
    Findings become notes for the name patterns in `ignore` and the kinds in `allow`.
    `eager` switches compilation off. `source` names installed files or folders that are the user's own code.
    """
    return Watcher(steps, ignore, stop, eager=eager, allow=allow, source=source)


class Watcher:
    """The result of `watch`. Its public members are `reports` and `ok`."""

    def __init__(
        self,
        steps: int,
        ignore: str | Iterable[str],
        stop: bool,
        save: Callable[[Sequence[Report]], None] | None = None,
        *,
        eager: bool = False,
        allow: str | Iterable[str] = (),
        source: Path | Iterable[Path] = (),
    ) -> None:
        if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
            raise UsageError(f"steps={steps!r} cannot be traced. Pass a whole number of at least 1.")
        self.steps, self.stop, self.eager = steps, stop, eager
        self.excuses = checked_excuses(ignore, allow)
        self._sources = _checked_sources(source)
        self._too_old: dict[str, None] = {}
        self._save, self._saved_at = save, -SECONDS_BETWEEN_SAVES
        self._monitors: list[Monitor] = []
        self._hooks: ExitStack | None = None
        self._told: dict[object, Finding] = {}
        self._final: list[Report] | None = None

    @property
    def reports(self) -> list[Report]:
        """One report for each framework that made a gradient call, covering the run so far."""
        return self._current_reports() if self._final is None else self._final

    @property
    def ok(self) -> bool:
        """Whether a gradient call was seen, the watch lasted to the end, and no problem was found."""
        reports = self.reports
        return bool(reports) and all(report.ok for report in reports)

    def __enter__(self) -> Watcher:
        if self._hooks is not None:
            raise UsageError("A watcher can be entered only once. Call gradbridge.watch() again.")
        hooks = self._hooks = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(hooks)
            hooks.enter_context(counted_as_source(self._sources))
            for backend in registry().backends.values():
                self._monitors.append(Monitor(backend, self))
                attach = partial(self._attach, hooks, backend, self._monitors[-1])
                hooks.enter_context(on_import(backend.modules, attach, partial(self._advise, backend)))
            on_failure.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is not None:
            hide_frames(error)
        with self._warning_on_failure("could not remove its hooks"), suppress(StopWatching):
            if self._hooks is not None:
                self._hooks.close()
        with self._warning_on_failure("could not finish its report"):
            self._final = []  # A report that cannot be finished is not ok.
            self._final = self._current_reports()
            if not self._is_silent:
                self._final = [publish(report, None, self.excuses) for report in self._final]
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

    def _current_reports(self) -> list[Report]:
        reports = (report for monitor in self._monitors if (report := monitor.report()))
        return [replace(report, caveats=(*report.caveats, *self._too_old)) for report in reports]

    def _attach(self, hooks: ExitStack, backend: Backend, monitor: Monitor, module: str) -> None:
        # An old framework may be imported only in passing, so it does not fail a run in another one.
        if sentence := too_old(backend):
            self._too_old[sentence] = None
        else:
            with monitor.guard():
                hooks.enter_context(backend.watch(module, monitor))

    def _advise(self, backend: Backend, module: str) -> None:
        if backend.import_advice and module == backend.modules[0]:
            self._print(
                text.wrapped(f"gradbridge: {module} cannot be imported. {backend.import_advice}", "hint")
            )

    def _closing_lines(self, reports: Sequence[Report]) -> Iterator[text.Line]:
        if not reports:
            saw_call = any(monitor.saw_call for monitor in self._monitors)
            for sentence in self._too_old or [text.NO_STEP_SEEN if saw_call else text.NOTHING_SEEN]:
                yield from text.wrapped(sentence, "warning")
            return
        yield text.Line("gradbridge, at the end of the run:", "aside")
        standing = {_key(f) for report in reports for f in report.findings if f.severity != "note"}
        for key, finding in self._told.items():
            if key not in standing:
                yield from text.wrapped(
                    f"withdrawn, as later steps showed otherwise: {finding.message}", "ok"
                )
        for report in reports:
            yield from text.report_lines(report)

    def _checkpoint(self) -> None:
        self._saved_at = time.monotonic()
        if self._save is not None:
            with self._warning_on_failure("could not save its report"):
                self._save(self.reports)

    def _print(self, lines: Iterable[text.Line]) -> None:
        with suppress(OSError, ValueError):  # The script may have closed stderr.
            if sys.stderr is not None:
                terminal.write(lines, sys.stderr)

    @contextmanager
    def _warning_on_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fallback(what)
            self.warn(f"gradbridge {what}: {describe_error(error)}")


def _checked_sources(source: Path | Iterable[Path]) -> list[str]:
    paths = source if isinstance(source, Iterable) and not isinstance(source, str) else [source]
    found = []
    for path in paths:
        if not isinstance(path, (str, os.PathLike)) or not os.path.exists(path):
            raise UsageError(
                f"The source {str(path)!r} does not exist. Name a file or a folder of your code."
            )
        found.append(os.path.realpath(path))
    return found


def _key(finding: Finding) -> object:
    """Equal for two tellings of one fault, though later steps may have cleared some of its parameters."""
    return finding.kind, site_of(finding.location), finding.kind == "rank_mismatch" and finding.parameters
