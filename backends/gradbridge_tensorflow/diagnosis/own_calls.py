"""Gradient calls inside the loss: a whole training step may be diagnosed, and then its own tape counts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf

from gradbridge.plugin import FlowBuilder, Gradient, Graph, ancestors
from gradbridge_tensorflow import internals, measuring
from gradbridge_tensorflow.internals import patches
from gradbridge_tensorflow.parameters import unwrapped
from gradbridge_tensorflow.tracing import places
from gradbridge_tensorflow.tracing.recorder import Recorder, note_derivatives
from gradbridge_tensorflow.tracing.tapes import GradientCall, Tapes, TracedCall

Original = Callable[..., Any]


class Outcome(NamedTuple):
    loss: float
    gradients: dict[str, Gradient | None]
    """For the parameters that the call asked for."""
    tables: FlowBuilder | None = None
    """What its backward pass showed, if that ran eagerly."""


class OwnCalls:
    """Collects the loss's own gradient calls on the parameters, over all runs of an experiment."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._names = {id(unwrapped(value)): name for name, value in parameters.items()}
        self._outcomes: dict[int, tuple[GradientCall, Callable[[], Outcome]]] = {}

    @contextmanager
    def followed(self, recorder: Recorder) -> Iterator[None]:
        tapes = Tapes(recorder.position)

        def gradient(
            original: Original, tape: Any, target: Any, sources: Any, *rest: Any, **more: Any
        ) -> Any:
            if target is None or places.called_by_tensorflow():
                return original(tape, target, sources, *rest, **more)
            call = tapes.begin_call(tape, target, sources)
            recorder.backward.tables.begin_backward()
            results = original(tape, target, sources, *rest, **more)
            note_derivatives(call, results, recorder)
            if not any(id(unwrapped(source)) in self._names for source in call.sources):
                return results
            self._note(call, tf.nest.flatten(results), recorder, tapes)
            return tf.nest.pack_sequence_as(results, call.results)

        with tapes.followed(), patches.hook("tape gradients", gradient):
            yield

    @property
    def are_any(self) -> bool:
        return bool(self._outcomes)

    def outcome(self, traced: TracedCall) -> Outcome:
        return self._outcomes[id(traced.call)][1]()

    def training(self, calls: Sequence[TracedCall], graph: Graph, ends: Collection[int]) -> list[TracedCall]:
        """Those calls that train the parameters, as opposed to feeding a penalty, an inner step or a log."""
        calls = [traced for traced in calls if id(traced.call) in self._outcomes]
        if not calls or not ends:
            return calls
        feeding = _ancestors(graph, ends)
        written = _ancestors(graph, [c.source for cuts in graph.cuts.values() for c in cuts if _is_write(c)])
        found = []
        for traced in calls:
            results = set(map(traced.node_of, tf.nest.flatten(traced.call.results, expand_composites=True)))
            targets = [node for node in map(traced.node_of, traced.call.targets) if node is not None]
            is_of_the_loss = not _ancestors(graph, targets).isdisjoint(ends)
            is_empty = not any(self.outcome(traced).gradients.values())
            if results.isdisjoint(feeding) and (
                is_of_the_loss or is_empty or not results.isdisjoint(written)
            ):
                found.append(traced)
        return found

    def _note(self, call: GradientCall, results: list[Any], recorder: Recorder, tapes: Tapes) -> None:
        names = [self._names.get(id(unwrapped(source))) for source in call.sources]
        asked = {name: result for name, result in zip(names, results, strict=True) if name}
        # Zeros let the step go on past its optimizer, which would raise over a None.
        call.results = [
            tf.zeros(source.shape, source.dtype) if name and result is None else result
            for name, source, result in zip(names, call.sources, results, strict=True)
        ]
        if tf.executing_eagerly():
            recorder.builder.calls.append(TracedCall(call, recorder.find))
            with recorder.pausing():
                gradients = dict(zip(asked, measuring.measure(list(asked.values())), strict=True))
                loss = measuring.total(call.targets)
            outcome = Outcome(loss, gradients, copy.copy(recorder.backward.tables))
            self._outcomes[id(call)] = (call, lambda: outcome)
        else:
            tapes.keep(call)
            with recorder.pausing():
                self._outcomes[id(call)] = (call, _tapped(call, asked))
        recorder.backward.tables.begin_backward()


def _tapped(call: GradientCall, asked: Mapping[str, Any]) -> Callable[[], Outcome]:
    """Have a graph, which is only our copy of the user's, store its norms where they can be read."""
    present = {name: gradient for name, gradient in asked.items() if gradient is not None}
    with tf.init_scope():
        store = internals.PlainVariable(tf.zeros((1 + len(present), 2), tf.float64), trainable=False)
    with internals.stop_recording():
        loss = tf.add_n([tf.cast(tf.reduce_sum(target), tf.float64) for target in call.targets])
        rows = tf.stack([tf.stack([loss, loss]), *map(measuring.summary, present.values())])
        store.assign(tf.stop_gradient(rows))

    def outcome() -> Outcome:
        first, *rest = store.numpy()
        found = {
            name: measuring.from_summary(present[name], row) for name, row in zip(present, rest, strict=True)
        }
        return Outcome(float(first[0]), {name: found.get(name) for name in asked})

    return outcome


def _is_write(cut: Any) -> bool:
    return bool(cut.cause == "state_write")


def _ancestors(graph: Graph, ends: Iterable[int]) -> set[int]:
    """All that `ends` are computed from, other than through a variable."""

    def sources(node: int) -> list[int]:
        return [*graph.inputs[node], *(cut.source for cut in graph.cuts.get(node, ()) if not _is_write(cut))]

    return ancestors(ends, sources)
