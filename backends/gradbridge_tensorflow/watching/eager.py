"""Watching gradient calls that run eagerly."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradbridge.plugin import Graph, Observation
from gradbridge_tensorflow import exits, internals, norms, variables
from gradbridge_tensorflow.owner import Owner
from gradbridge_tensorflow.recorder import Recorder
from gradbridge_tensorflow.tapes import Call, TracedCall
from gradbridge_tensorflow.watching.observations import Request

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

# Operations outside a tape are recorded too, since one may be the fault, but only this many in a row.
MAX_IDLE_OPERATIONS = 50_000


class _Thread(threading.local):
    recorder: Recorder | None = None
    hooks: ExitStack | None = None
    numpy_hooks: ExitStack | None = None
    busy_at = 0


class EagerSteps(Owner):
    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor
        self._thread = _Thread()
        self._home = threading.get_ident()
        self._open: list[ExitStack] = []
        self._handles: dict[int, tuple[str, Any]] = {}
        self._arrived: list[tuple[Request, Graph | None, Recorder | None]] = []

    @property
    def recorder(self) -> Recorder | None:
        return self._thread.recorder

    @property
    def is_away(self) -> bool:  # type: ignore[override]
        return self._monitor.paused

    def position(self) -> int | None:
        recorder = self._thread.recorder
        return recorder.position() if recorder else None

    def start(self) -> None:
        """Record on this thread, if a trace is wanted."""
        thread = self._thread
        if not self._monitor.tracing or thread.hooks in self._open:
            return
        if thread.recorder is None:
            thread.busy_at, thread.recorder = 0, Recorder(self, observing=True, tolerant=False)
        thread.hooks = self._entered(thread.recorder.recording())

    def stop(self) -> None:
        while self._open:
            self._open.pop().close()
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
            self.start()
            if thread.recorder is not None:
                thread.recorder.forget_writes([handle for _, handle in self._handles.values()])
                if thread.numpy_hooks not in self._open:
                    thread.numpy_hooks = self._entered(exits.through_numpy(thread.recorder))

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        recorder = self._thread.recorder
        with ExitStack() as stack:
            if recorder is not None:
                stack.enter_context(recorder.pausing())
            yield

    def gradient(self, compute: Callable[[], Any], tape: Any, target: Any, sources: Any) -> Any:
        monitor, recorder = self._monitor, self._thread.recorder
        if not monitor.checking and not monitor.waiting:
            results = compute()
            if variables.is_variable(_first(sources)) and _is_last_replica():
                self._observer.step()
            return results
        call = None
        with monitor.guard():
            call = self._observer.tapes.begin_call(tape, target, sources)
        if call is None:
            return compute()
        if recorder is not None:
            recorder.backward.restart()
        try:
            with ExitStack() as stack:
                if not self._observer.tapes.is_any_open(besides=tape):
                    stack.enter_context(self.unrecorded())
                results = compute()
        except Exception as error:
            with self._observer.working():
                self._failed(call, error)
            raise
        is_step = False
        with self._observer.working():
            call.results = tf.nest.flatten(results)
            is_step = self._arrive(Request.of(call, self._observer.names))
        if is_step:
            self._observer.step()
        return results

    def _entered(self, hooks: Any) -> ExitStack:
        stack = ExitStack()
        self._open.append(stack)
        stack.enter_context(hooks)
        return stack

    def _close(self, stack: ExitStack | None) -> None:
        if stack in self._open:
            self._open.remove(stack)
            stack.close()

    @contextmanager
    def guard(self) -> Iterator[None]:
        with self._monitor.guard():
            yield
        thread, position = self._thread, self.position() or 0
        if position - thread.busy_at > MAX_IDLE_OPERATIONS:
            thread.busy_at = position
            if not self._observer.tapes.is_any_open():
                self.stop()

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
                parameters = [variables.describe(name, variable) for name, variable in named.items()]
                self._monitor.raised(Observation(parameters, gradients=failures), error)

    def _view(self, request: Request) -> Graph | None:
        recorder = self._thread.recorder
        if recorder is None or request.call.log is None:
            return None
        recorder.settle()
        return request.view(recorder.trace.graph, TracedCall(request.call, recorder.find))

    def _failed(self, call: Call, error: Exception) -> None:
        recorder = self._thread.recorder
        if recorder is not None and recorder.backward.has_raised(error):
            call.results = [None] * len(call.sources)
            request = Request.of(call, self._observer.names)
            if (graph := self._view(request)) is not None:
                self._monitor.raised(recorder.backward.account(error, request.parameters(), graph), error)

    def _arrive(self, request: Request) -> bool:
        """Take one replica's call. True if it completes a step."""
        if not request.sources:
            return False
        thread = self._thread
        self._arrived.append((request, self._view(request), thread.recorder))
        if thread.recorder is not None:
            thread.busy_at = thread.recorder.position()
            for name, source in request.sources.items():
                if variables.is_variable(source):
                    handle = variables.storage_of(source)
                    self._handles[internals.tensor_id(handle)] = (name, handle)
        if not self._observer.tapes.is_any_open():
            self._close(thread.numpy_hooks)
            self._close(thread.hooks if threading.get_ident() != self._home else None)
        if not _is_last_replica():
            return False
        arrived, self._arrived = self._arrived, []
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
        totals = norms.across_replicas([request.results for request, _, _ in arrived])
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
