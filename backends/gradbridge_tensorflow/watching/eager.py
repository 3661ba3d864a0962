"""Watching gradient calls that run eagerly."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradbridge import GraphTooLargeError
from gradbridge.plugin import Graph, Location, Observation, ancestors, log_fallback, swallowed
from gradbridge_tensorflow import internals, measuring
from gradbridge_tensorflow.parameters import describe, is_variable, storage_of
from gradbridge_tensorflow.tracing import escapes, places
from gradbridge_tensorflow.tracing.owner import Owner
from gradbridge_tensorflow.tracing.recorder import Recorder
from gradbridge_tensorflow.tracing.tapes import GradientCall, TracedCall
from gradbridge_tensorflow.watching.calls import Request
from gradbridge_tensorflow.watching.intent import in_memory

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

# Operations outside a tape are recorded too, since one may be the fault, but only this many in a row.
MAX_IDLE_OPERATIONS = 50_000
# Where no eager tape is expected, as in an evaluation before the first step, far fewer are worth their cost.
MAX_UNEXPECTED_OPERATIONS = 1_000
_VALUES_PER_OPERATION = 100_000
_REMEMBERED_CALLS = 8
_GAP = "A long stretch of operations before the tape was not recorded. If it is read there, move that inside."
_DROPPED = "Part of a step could not be traced, so its findings may have no line."
_TOO_LONG = "A step has too many operations to be traced, so its findings have no line."


class _Thread(threading.local):
    recorder: Recorder | None = None
    hooks: ExitStack | None = None
    numpy_hooks: ExitStack | None = None
    busy_at = 0
    allowance = MAX_UNEXPECTED_OPERATIONS
    has_gap = False


class EagerSteps(Owner):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._home = threading.get_ident()
        self._open: list[ExitStack] = []
        self._handles: dict[int, tuple[str, Any]] = {}
        self._arrived: list[tuple[Request, Graph | None, Recorder | None]] = []
        self._untaped: deque[tuple[weakref.ref[Any], Location | None, list[int]]] = deque(
            maxlen=_REMEMBERED_CALLS
        )

    @property
    def recorder(self) -> Recorder | None:
        return self._thread.recorder

    @property
    def is_away(self) -> bool:  # type: ignore[override]
        return self._monitor.paused

    def position(self) -> int | None:
        recorder = self._thread.recorder
        return recorder.position() if recorder else None

    def called_outside_a_tape(self, model: Any, outputs: Any) -> None:
        """Remember the call cheaply, so that it can be blamed even if its operations were not recorded."""
        with swallowed("remembering a model's call"):
            tensors = [each for each in tf.nest.flatten(outputs) if isinstance(each, internals.EagerTensor)]
            ids = list(map(internals.tensor_id, tensors))
            self._untaped.append((weakref.ref(model), places.running(), ids))

    def variables_behind(self, targets: Sequence[Any]) -> list[Any]:
        """Those that the targets were computed from, whether a tape watched them or not."""
        if (recorder := self._thread.recorder) is None:
            return []
        ends = [node for node in map(recorder.find, targets) if node is not None]
        behind = ancestors(ends, recorder.builder.graph.sources)
        return [
            variable for variable in in_memory(internals.PlainVariable) if recorder.find(variable) in behind
        ]

    def expect_no_tape(self) -> None:
        self._thread.allowance = MAX_UNEXPECTED_OPERATIONS

    def start(self) -> None:
        """Record on this thread, if a trace is wanted."""
        thread = self._thread
        if not self._monitor.tracing or thread.hooks in self._open:
            return
        if thread.recorder is None:
            thread.busy_at, thread.recorder = 0, Recorder(self, observing=True, tolerant=False)
        thread.hooks = self._entered(thread.recorder.recording())

    def stop(self) -> None:
        for stack in self._open[::-1]:
            self._close(stack)
        self._thread.recorder = None
        self._handles.clear()
        self._observer.tapes.forget_eager()

    def opening(self) -> None:
        """A tape is opened."""
        if not self._monitor.tracing:
            return
        thread = self._thread
        with self._monitor.guard():
            if (self.position() or 0) > MAX_IDLE_OPERATIONS and not self._observer.tapes.is_any_open():
                self.stop()
            is_resumed, thread.allowance = thread.recorder is None, MAX_IDLE_OPERATIONS
            self.start()
            if thread.recorder is not None and tf.executing_eagerly():
                for reference, location, ids in list(self._untaped) if is_resumed else ():
                    if ids and (model := reference()) is not None:
                        thread.recorder.add_unseen(model.name, location, model.weights, ids)
                thread.recorder.forget_writes([handle for _, handle in list(self._handles.values())])
                if thread.numpy_hooks not in self._open:
                    thread.numpy_hooks = self._entered(escapes.through_numpy(thread.recorder))

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        recorder = self._thread.recorder
        with ExitStack() as stack:
            if recorder is not None:
                stack.enter_context(recorder.pausing())
            yield

    def gradient(
        self, compute: Callable[[], Any], begin: Callable[[], GradientCall], tape: Any, sources: Any
    ) -> Any:
        monitor, recorder = self._monitor, self._thread.recorder
        if not monitor.checking and not monitor.waiting:
            results = compute()
            is_step = is_variable(_first(sources)) or not self._observer.tapes.is_inside_another(tape)
            if is_step and _is_last_replica():
                self._observer.step()
            return results
        call = None
        with self._observer.attempt():
            call = begin()
        if call is None:
            results = compute()
            self._observer.step()
            return results
        if recorder is not None:
            recorder.backward.tables.begin_backward()
        try:
            with ExitStack() as stack:
                if not self._observer.tapes.is_any_open(besides=tape):
                    stack.enter_context(self.unrecorded())
                results = compute()
        except Exception as error:
            with self._observer.working():
                self._failed(call, error)
            raise
        is_step = not call.is_inner and _is_last_replica()
        with self._observer.working():
            call.results = tf.nest.flatten(results)
            if call.sources:
                is_step = self._arrive(self._observer.request(call))
            else:
                self._observer.asked_for_nothing(call)
        if is_step:
            self._observer.step()
        return results

    def _entered(self, hooks: Any) -> ExitStack:
        stack = ExitStack()
        self._open.append(stack)
        stack.enter_context(hooks)
        return stack

    def _close(self, stack: ExitStack | None) -> None:
        with self._lock:
            if stack in self._open:
                self._open.remove(stack)
                stack.close()

    @contextmanager
    def guard(self) -> Iterator[None]:
        thread = self._thread
        try:
            yield
        except Exception as error:
            log_fallback("the trace is dropped, and starts again at the next tape")
            self._monitor.caveat(_TOO_LONG if isinstance(error, GraphTooLargeError) else _DROPPED)
            self.stop()
        if (recorder := thread.recorder) is not None:
            effort = recorder.position()
            if thread.allowance < MAX_IDLE_OPERATIONS:
                effort += recorder.values_read // _VALUES_PER_OPERATION
            if effort - thread.busy_at > thread.allowance:
                thread.busy_at = effort
                if not self._observer.tapes.is_any_open() and tf.executing_eagerly():
                    self.stop()
                    thread.has_gap = True

    def before_write(self, handle: Any) -> None:
        """A script that updates a variable by hand is its optimizer."""
        if known := self._handles.get(internals.tensor_id(handle)):
            self._observer.hold([known[0]], by_hand=True)

    def leaves_out(self, function: Any) -> bool:
        return self._observer.compiled.is_step(function)

    def call_failed(self, function: Any, error: Exception) -> None:
        recorder, names = self._thread.recorder, self._observer.names
        with self._observer.working():
            if recorder is not None:
                named = dict(
                    zip(names.of(function.trainable_variables), function.trainable_variables, strict=True)
                )
                failures = dict.fromkeys(named, recorder.backward.explain(error))
                parameters = [describe(name, variable) for name, variable in named.items()]
                self._monitor.raised(Observation(parameters, gradients=failures), error)

    def _view(self, request: Request) -> Graph | None:
        recorder = self._thread.recorder
        if recorder is None or request.call.log is None:
            return None
        recorder.settle()
        view = request.view(recorder.builder.graph, TracedCall(request.call, recorder.find))
        if self._thread.has_gap and not view.parameters.keys() >= set(request.lacking):
            view.blind = _GAP
        return view

    def _failed(self, call: GradientCall, error: Exception) -> None:
        recorder = self._thread.recorder
        if recorder is not None and recorder.backward.has_raised(error):
            call.results = [None] * len(call.sources)
            request = self._observer.request(call)
            if (graph := self._view(request)) is not None:
                self._monitor.raised(recorder.backward.account(error, request.parameters(), graph), error)

    def _arrive(self, request: Request) -> bool:
        """Take one replica's call. True if it completes a step."""
        if not request.sources:
            return False
        thread = self._thread
        # Only replicas make one step together. Another thread that trains a model has steps of its own.
        arrived = self._arrived if tf.distribute.has_strategy() else []
        arrived.append((request, self._view(request), thread.recorder))
        thread.has_gap = False
        if thread.recorder is not None:
            thread.busy_at = thread.recorder.position()
            for name, source in request.sources.items():
                if is_variable(source):
                    handle = storage_of(source)
                    self._handles[internals.tensor_id(handle)] = (name, handle)
        if not self._observer.tapes.is_any_open():
            self._close(thread.numpy_hooks)
            self._close(thread.hooks if threading.get_ident() != self._home else None)
        if not _is_last_replica():
            return False
        if arrived is self._arrived:
            self._arrived = []
        self._observe(arrived)
        return True

    def _observe(self, arrived: list[tuple[Request, Graph | None, Recorder | None]]) -> None:
        monitor = self._monitor
        if not monitor.checking:  # Only the parameters that have not trained yet are of interest.
            waiting = monitor.waiting
            for request, _, _ in arrived:
                request.results = {n: r for n, r in request.results.items() if n in waiting and r is not None}
                request.sources = {name: request.sources[name] for name in request.results}
        observations = []
        totals = measuring.across_replicas([request.results for request, _, _ in arrived])
        for (request, graph, recorder), gradients in zip(arrived, totals, strict=True):
            loss = sum(float(np.sum(internals.host_values(target)).real) for target in request.call.targets)
            flow = partial(recorder.flow, graph, gradients) if recorder and graph else None
            observations.append(request.measured(graph, loss, gradients, flow))
            self._observer.observe(request, graph, observations[-1:])
        if len(observations) > 1 and monitor.tracing:
            monitor.compare_replicas(observations)


def _first(sources: Any) -> Any:
    is_flat = isinstance(sources, (list, tuple)) and sources and not tf.nest.is_nested(sources[0])
    return sources[0] if is_flat else next(iter(tf.nest.flatten(sources)), None)


def _is_last_replica() -> bool:
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        return True
    return internals.replica_number() == len(tf.distribute.get_strategy().extended.worker_devices) - 1
