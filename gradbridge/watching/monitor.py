"""The monitor: numbers the steps of one backend, keeps the schedule, and hands what is seen to the record."""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from gradbridge.analysis.assessment import Assessment, assess
from gradbridge.analysis.forms import lookups_in
from gradbridge.contract.backend import Backend
from gradbridge.contract.registry import registry
from gradbridge.contract.watching import LazyPulse, Monitor, Replayable, State, read_pulse
from gradbridge.debug import log_fallback
from gradbridge.errors import describe_error
from gradbridge.evidence.events import Handling, Update
from gradbridge.evidence.graph import Graph
from gradbridge.evidence.measurements import Parameter
from gradbridge.evidence.observation import Observation
from gradbridge.evidence.vocabulary import Form
from gradbridge.report import Report
from gradbridge.toolkit.pause import paused
from gradbridge.verifying.verifier import Verifier
from gradbridge.watching.announcer import Announcer
from gradbridge.watching.calls import Call
from gradbridge.watching.compiled import CompiledCalls
from gradbridge.watching.options import Options
from gradbridge.watching.record import Record
from gradbridge.watching.reporter import Reporter
from gradbridge.watching.schedule import FIRST_UPDATES, MAX_FUNCTIONS, MAX_UNREAD_PULSES, PATIENCE, Schedule
from gradbridge.wording.names import counted


class StopWatching(BaseException):
    """Ends the script after the traced steps. No `except Exception` in the script catches it."""


class RunMonitor(Monitor):
    def __init__(self, backend: Backend, options: Options, announcer: Announcer) -> None:
        self._backend, self._options, self._announcer = backend, options, announcer
        self._schedule = Schedule(options.steps, options.trace_at)
        self._record = Record(self._schedule, options.rerun)
        self._compiled = CompiledCalls(self._record, self)
        self._reporter = Reporter(backend, options, announcer, self._record, self)
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._unread: deque[Callable[[], None]] = deque()
        """Reads the pulse of an earlier step."""
        self._states: dict[object, Any] = {}
        self._looks: list[Callable[[BaseException | None], Observation | None]] = []
        self._updates_by: Counter[int] = Counter()
        self._inspected_after: dict[int, int] = {}
        self._breakdown: str | None = None
        self._explained: int | None = None
        self._has_news = self._is_replaying = self._is_complete = False
        self.steps, self.eager, self.verify, self.silent = 0, options.eager, options.verify, False
        self.saw_call = False
        self.verifier: Verifier = self._reporter.verifier

    @property
    def paused(self) -> bool:
        return bool(paused or self._breakdown) or os.getpid() != self._process

    @property
    def tracing(self) -> bool:
        return self._schedule.traces(self.steps + 1) and not self.paused

    @property
    def sizing(self) -> bool:
        return self._is_replaying or self._record.wants_sizes(self.steps + 1)

    @property
    def checking(self) -> bool:
        return self._schedule.checks(self.steps + 1) and not self.paused

    @property
    def scheduled(self) -> bool:
        return self._schedule.is_due(self.steps + 1)

    @property
    def waiting(self) -> Collection[str]:
        with self._lock:
            return frozenset(self._record.ledger.waiting)

    @property
    def has_optimizer(self) -> bool:
        return self._record.ledger.held is not None

    def state(self, make: Callable[[Monitor], State]) -> State:
        with self._lock:
            if make not in self._states:
                self._states[make] = make(self)
            return cast(State, self._states[make])

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fallback(f"{subject} is left out")
            self.caveat(f"{subject} could not be examined: {describe_error(error)}")

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fallback(f"{self._backend.name} is no longer observed")
            if self._breakdown is None:
                self._breakdown = (
                    f"gradbridge stopped observing {self._backend.name} after {counted(self.steps, 'step')}, "
                    f"and training goes on: {describe_error(error)}"
                )
                self._announcer.warn(self._breakdown)

    def caveat(self, sentence: str) -> None:
        with self._lock:
            self._reporter.caveat(sentence)

    def pulse(self, pulse: LazyPulse) -> None:
        if self.paused:
            return
        with self._lock:
            self._unread.append(partial(self._read_pulse, self.steps + 1, pulse))
            if not callable(pulse) or len(self._unread) > MAX_UNREAD_PULSES:
                self._read_pulses()

    def observe(self, observation: Observation, *, requested: bool = True, scaled: bool = False) -> None:
        if self.paused:
            return
        with self._lock:
            self._read_pulses()
            step, record = self.steps + 1, self._record
            self.add(
                step, observation, record.assess(step, observation), record.updates.count, requested, scaled
            )

    def irregular(self, parameters: Iterable[Parameter], form: Form, graph: Graph | None = None) -> None:
        with self._lock:
            self._record.forms.lookups |= {} if graph is None else lookups_in(graph)
            for parameter in parameters:
                self._record.forms.record(parameter, form)

    def raised(self, observation: Observation, error: BaseException) -> None:
        if self.paused:
            return
        with self._lock:
            found, self._explained = assess(observation), id(error)
            self._record.add_failure(self.steps + 1, found)
            self._reporter.announce_failure(found, error)

    def step(self) -> None:
        if not paused and os.getpid() == self._process:
            self._end_steps(1)

    def pass_over(self) -> None:
        self.saw_call = True

    def skipped(self, look: Callable[[], Observation]) -> None:
        if not self.paused:
            with self._lock:
                self._read_pulses()
                self._record.episodes.skip(self.steps + 1, lambda: assess(look()))

    @contextmanager
    def compiled(self, call: Replayable) -> Iterator[None]:
        if paused or os.getpid() != self._process:
            yield
            return
        kept = None
        with self._lock, self.guard(), self._replaying():
            if not self._breakdown:
                if self.wants_inputs(call):
                    self._read_pulses()
                kept = self._compiled.begin(call, self.steps + 1)
        try:
            yield
        except Exception as error:
            if kept is not None:
                self._look_into_failure(kept, error)
            raise
        with self._lock, self.guard():
            if kept is not None and not self._breakdown:
                is_due = self._compiled.end(kept, self.steps + 1)
                # Waiting for the earlier calls costs nothing, now that this one is queued.
                if call.runs_behind:
                    self._read_pulses()
                self._unread.append(partial(self._read_call, kept))
                if is_due or len(self._unread) > MAX_UNREAD_PULSES:
                    self._read_pulses()
                self._compiled.forget(kept)
        self._end_steps(call.steps)

    def wants_inputs(self, call: Replayable) -> bool:
        return not self.paused and self._compiled.wants(call, self.steps + 1)

    def optimizer(self, names: Collection[str], *, stepped: bool) -> None:
        with self._lock:
            if self._record.ledger.hold(names, stepped):
                self._schedule.retrace(self.steps)
            if stepped and self._record.last_look >= self.steps:
                self._schedule.undecided = self._record.is_undecided(self.steps)

    def update(self, optimizer: Hashable, describe: Callable[[], Update]) -> None:
        if self.paused:
            return
        with self._lock:
            record, key = self._record, hash(optimizer)
            record.updates.count += 1
            # An optimizer for each parameter is rare, but one for each step must not fill the memory.
            key = key if key in self._updates_by or len(self._updates_by) < 100 * MAX_FUNCTIONS else 0
            self._updates_by[key] += 1
            if self._updates_by[key] <= FIRST_UPDATES or self._inspected_after[key] < record.last_look:
                self._inspected_after[key] = record.last_look
                with self.attempt("An update"):
                    record.updates.record(max(self.steps, 1), describe())
                self._has_news = True
            if not self.steps and record.updates.count == self._options.steps:
                self._announce_certain()

    def handled(self, handling: Handling) -> None:
        with self._lock:
            # A gradient with NaN or Inf is thrown away on purpose.
            if not self.paused and not (handling.action == "unused" and self._record.episodes.current):
                self._record.updates.handled(handling)

    def fixed(self, names: Collection[str]) -> None:
        with self._lock:
            self._record.ledger.fixed.update(names)

    def inputs(self, names: Collection[str]) -> None:
        with self._lock:
            self._record.ledger.inputs.update(names)

    def at_end(self, look: Callable[[BaseException | None], Observation | None]) -> None:
        self._looks.append(look)

    def compare_ranks(self, observation: Observation, exchange: Callable[[str], Sequence[str]]) -> None:
        own = self._reporter.report_of(assess(observation))
        self._compare([Report.from_json(text) for text in exchange(own.to_json())])

    def compare_replicas(self, observations: Sequence[Observation]) -> None:
        self._compare([self._reporter.report_of(assess(observation)) for observation in observations])

    def add(
        self,
        step: int,
        observation: Observation,
        found: Assessment,
        updates: int,
        requested: bool = True,
        scaled: bool = False,
    ) -> None:
        sample = self._record.add(step, observation, found, updates, requested, scaled)
        self._has_news = True
        if sample is not None and not self.silent:
            with paused:
                registry().manager.hook.gradbridge_step(sample=sample)

    def finish(self, error: BaseException | None) -> None:
        """Look once more, while the hooks are still on. `error` is what ended the script, if anything did."""
        self._is_complete = error is None
        self._record.died_for_want_of_gradient = isinstance(error, Exception) and (
            id(error) == self._explained or "None" in repr(error)
        )
        if self.paused:
            return
        with self._lock, self.guard():
            self._read_pulses()
            with self._replaying():
                self._compiled.look_at_the_last()
            self.verifier.settle(max(self.steps, 1))
            for look in self._looks:
                with self.attempt("The end of the run"):
                    if observation := look(None if isinstance(error, StopWatching) else error):
                        self._record.add_last_look(self.steps + 1, observation)
            if isinstance(error, Exception) and self._record.forms.irregular:
                with self.attempt("The script's exception"):
                    if refusal := self._backend.refusal(error):
                        self._record.forms.blame(refusal, describe_error(error))

    def release(self) -> None:
        """Let go of the script's tensors."""
        self._compiled = CompiledCalls(self._record, self)
        self._unread.clear()
        self._looks.clear()
        self._states.clear()

    def report(self) -> Report | None:
        """The verdicts of the run so far, or None if it has had no gradient call."""
        with self._lock:
            return self._reporter.report(self._is_complete, self._breakdown)

    def _compare(self, reports: Sequence[Report]) -> None:
        with self._lock:
            self._reporter.compare(reports)

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        was_replaying, self._is_replaying = self._is_replaying, True
        try:
            yield
        finally:
            self._is_replaying = was_replaying

    def _read_pulses(self) -> None:
        while self._unread:
            with self.attempt("The pulse of a step"):
                self._unread.popleft()()

    def _read_pulse(self, step: int, pulse: LazyPulse) -> None:
        episodes = self._record.episodes
        had_episode = episodes.current is not None
        self._record.add_pulse(step, read_pulse(pulse), of_gradients=True)
        if had_episode or episodes.current is not None:
            self._schedule.undecided = self._record.is_undecided(step)

    def _read_call(self, call: Call) -> None:
        with self._replaying():
            self._compiled.read(call)
        if call.steps:
            self._plan(call.steps[-1])

    def _look_into_failure(self, call: Call, error: Exception) -> None:
        with self._lock, self.guard(), self._replaying():
            self._read_pulses()
            if steps := self._compiled.fail(call, self.steps + 1, error):
                self._end_steps(steps)

    def _plan(self, step: int) -> None:
        """Decide how closely to look at the steps after this one."""
        record, schedule = self._record, self._schedule
        if step == schedule.window < PATIENCE and record.ledger.awaits_a_turn:
            schedule.window += 1
        elif step <= schedule.window < PATIENCE and record.episodes.is_backing_off:
            schedule.window = max(schedule.window, step + self._options.steps)
        if (record.wants_a_trace and step >= schedule.window) or record.episodes.wants_a_trace:
            record.wants_a_trace = False
            schedule.retrace(step)
        schedule.undecided = record.is_undecided(step)

    def _end_steps(self, count: int) -> None:
        with self._lock:
            self.steps += count
            if self.verifier.settle(self.steps - count + 1):
                self._has_news = True
            schedule, record = self._schedule, self._record
            if (
                self._has_news or schedule.undecided or self.steps == schedule.window
            ) and not self._breakdown:
                with self.guard():
                    self._plan(self.steps)
            # A NaN in the last traced step may be a batch that the script skips.
            is_open = (
                record.episodes.is_undecided
                and not self._breakdown
                and self.steps < schedule.window + PATIENCE
            )
            if self._options.stop and schedule.may_stop(self.steps) and not is_open:
                raise StopWatching
            if (self._has_news or self.steps == schedule.window) and not self._breakdown:
                self._announce_certain()

    def _announce_certain(self) -> None:
        self._has_news = False
        with self.guard():
            self._reporter.announce_certain()
