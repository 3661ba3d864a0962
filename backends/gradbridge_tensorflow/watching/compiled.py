"""Watching tf.functions that hold gradient calls, Keras' training function among them."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradbridge.plugin import TOTAL, Flow, Gradients, Graph, Observation
from gradbridge_tensorflow import internals, measuring, state
from gradbridge_tensorflow.parameters import storage_of, unwrapped
from gradbridge_tensorflow.tracing import tapes
from gradbridge_tensorflow.tracing.builder import Builder, Cell
from gradbridge_tensorflow.tracing.recorder import Recorder
from gradbridge_tensorflow.tracing.walk import Walk, functions_of
from gradbridge_tensorflow.watching.calls import Request
from gradbridge_tensorflow.watching.deferred import DeferredStep
from gradbridge_tensorflow.watching.replay import Replay, Saved

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

_HEAVY_BYTES = 2**24


def views_in(graph: Any, observer: Observer, builder: Builder | None = None) -> dict[int, Graph]:
    """The neutral graph of each request that was made in a function's own graph, by the request's `id`."""
    builder = builder or Builder()
    walk = Walk(builder, graph)
    walk.call([])
    observer.settle(builder)
    own = [traced for traced in builder.calls if any(traced.call is call for call in tapes.calls_in(graph))]
    written = {
        value.base
        for values in walk.values.values()
        for value in values
        if isinstance(value, Cell) and value.is_changed
    }
    views = {}
    for traced in own:
        request: Request = traced.call.note
        view = views[id(request)] = request.view(builder.graph, traced)
        observer.hold([name for name, node in view.parameters.items() if node in written], by_hand=True)
    return views


class CompiledSteps:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._steps: weakref.WeakKeyDictionary[Any, _FunctionStep | None] = weakref.WeakKeyDictionary()

    def is_step(self, function: Any) -> bool:
        return self._step_of(function) is not None and not internals.is_recording()

    def call(self, original: Callable[..., Any], function: Any, *parts: Any, **named: Any) -> Any:
        step = self._step_of(function) if tf.executing_eagerly() else None
        if step is None or self._observer.monitor.paused:
            return original(function, *parts, **named)

        def save() -> list[Any]:
            arguments = [storage_of(each) for part in (*parts, *named.values()) for each in part]
            return [Saved(each, None) if step.is_heavy else Saved.of(each) for each in arguments]

        return step.run(lambda: original(function, *parts, **named), save)

    def _step_of(self, function: Any) -> _FunctionStep | None:
        try:
            return self._steps[function]
        except KeyError:
            step = None
        if self._observer.tapes.has_calls():
            with self._observer.attempt():
                graphs = _graphs_in(function.graph)
                step = _FunctionStep(self._observer, graphs) if any(map(tapes.calls_in, graphs)) else None
        self._steps[function] = step
        return step


def _graphs_in(root: Any) -> list[Any]:
    graphs = [root]
    for graph in graphs:
        bodies = (body for operation in graph.get_operations() for body in functions_of(operation))
        graphs += [body for body in dict.fromkeys(bodies) if body is not None and body not in graphs]
    return graphs


class _FunctionStep(DeferredStep):
    def __init__(self, observer: Observer, graphs: Sequence[Any]) -> None:
        self._graph, self._holders = graphs[0], list(filter(tapes.calls_in, graphs))
        super().__init__(observer, [call.note for holder in self._holders for call in tapes.calls_in(holder)])
        kinds = {operation.type for graph in graphs for operation in graph.get_operations()}
        sizes = {name: _bytes_of(value) for name, value in self.variables.items()}
        # What a py_function does to the gradient shows only when it has run.
        self.is_heavy = sum(sizes.values()) > _HEAVY_BYTES and "EagerPyFunc" not in kinds
        # TensorFlow copies a variable on every whole read once rows have been gathered from it.
        self._tables = {
            name: unwrapped(self.variables[name])
            for request in self.requests
            for name, result in request.results.items()
            if "ResourceGather" in kinds
            and isinstance(result, tf.IndexedSlices)
            and sizes.get(name, 0) > _HEAVY_BYTES
        }

    def describe(self) -> list[Graph]:
        views = {
            key: view for holder in self._holders for key, view in views_in(holder, self.observer).items()
        }
        return [views[id(request)] for request in self.requests]

    def weights(self) -> Mapping[str, float]:
        values = self._reader.read()
        measured = zip(values, measuring.measure(list(values.values())), strict=True)
        found = {name: summary.norm for name, summary in measured if summary}
        return found | {name: _norm_by_rows(table) for name, table in self._tables.items()}

    def measure(self, saved: Any, graphs: Sequence[Graph]) -> list[Observation | None] | None:
        tensors = [tensor for request in self.requests for tensor in _tensors_of(request)]
        replay = Replay(tensors)
        replay.run(self._graph, saved)
        if replay.has_gaps:
            return None
        found: dict[int, Observation] = {}
        graph_of = {id(request): graph for request, graph in zip(self.requests, graphs, strict=True)}
        for turn in self.turns:
            reached = [request for request in turn if replay.has(_tensors_of(request))]
            totals = measuring.across_replicas([replay.filled(request.results) for request in reached])
            for request, gradients in zip(reached, totals, strict=True):
                targets = replay.filled(request.call.targets)
                loss = sum(float(np.sum(internals.host_values(target)).real) for target in targets)
                flow = partial(self._flow, saved, request, gradients)
                found[id(request)] = request.measured(graph_of[id(request)], loss, gradients, flow)
        return [found.get(id(request)) for request in self.requests]

    @cached_property
    def _reader(self) -> state.Reader:
        storage = {
            name: storage_of(value) for name, value in self.variables.items() if name not in self._tables
        }
        return state.Reader({name: s for name, s in storage.items() if not tf.is_symbolic_tensor(s)})

    def _flow(self, saved: Any, request: Request, gradients: Gradients) -> Flow | None:
        """Replay the forward pass under a tape, which unrolls loops and shows each gradient function."""
        recorder = Recorder(observing=True, tolerant=True)
        inputs = {name: request.sources[name] for name in request.inputs}
        saved = [Saved.of(each.tensor) if each.value is None else each for each in saved]
        with internals.resumed_recording():
            with tf.GradientTape() as tape, recorder.recording():
                replay = Replay([*request.call.targets, *inputs.values()], recorder)
                replay.watch(inputs.values(), tape)
                replay.run(self._graph, saved)
            if not replay.has(request.call.targets):
                return None
            handles = {name: request.call.storage[id(source)] for name, source in request.sources.items()}
            copies = {
                name: copy for name, handle in handles.items() if (copy := replay.copy_of(handle)) is not None
            } | replay.filled(inputs)
            targets = replay.filled(request.call.targets)
            with recorder.backward.observed():
                tape.gradient(targets, list(copies.values()))
        graph = recorder.builder.graph
        graph.parameters = {
            name: node for name, c in copies.items() if (node := recorder.find(c)) is not None
        }
        graph.terms = {
            f"{TOTAL}{i}": node for i, t in enumerate(targets) if (node := recorder.find(t)) is not None
        }
        return recorder.flow(graph, gradients)


def _bytes_of(variable: Any) -> int:
    inner = unwrapped(variable)
    return int((inner.shape.num_elements() or 0) * inner.dtype.size)


def _norm_by_rows(table: Any) -> float:
    count = table.shape[0]
    rows = max(1, measuring.SLICE * count // table.shape.num_elements())
    parts = (tf.gather(table, tf.range(start, min(start + rows, count))) for start in range(0, count, rows))
    return math.hypot(*(summary.norm for part in parts for summary in measuring.measure([part]) if summary))


def _tensors_of(request: Request) -> list[Any]:
    flat = tf.nest.flatten([request.call.targets, request.results], expand_composites=True)
    return [tensor for tensor in flat if tf.is_symbolic_tensor(tensor)]
