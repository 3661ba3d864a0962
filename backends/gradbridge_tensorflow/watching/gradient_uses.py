"""What becomes of a gradient between the call that gives it and an update."""

from __future__ import annotations

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from gradbridge.plugin import Graph, Handling, ancestors, descendants, site_of
from gradbridge_tensorflow import internals, measuring
from gradbridge_tensorflow.tracing.recorder import Recorder
from gradbridge_tensorflow.watching.gradient_index import MULTIPLES, only_source
from gradbridge_tensorflow.watching.observer import Observer

# A loop's variable still holds the gradients of one step while those of the next are computed.
_OVERLAPPING_CALLS = 2


class _Thread(threading.local):
    def __init__(self) -> None:
        self.gradients: dict[int, str] = {}
        """The nodes of the latest gradients."""
        self.names: dict[int, str] = {}
        """The parameter's name for the node of every gradient that the recorder has seen."""
        self.earlier: deque[dict[str, weakref.ref[Any]]] = deque(maxlen=_OVERLAPPING_CALLS)


class GradientUses:
    """Follows eager gradients through the operations that are recorded after them."""

    def __init__(self, observer: Observer, recorder: Callable[[], Recorder | None]) -> None:
        self._observer, self._monitor, self._recorder = observer, observer.monitor, recorder
        self._thread = _Thread()
        self.handles: dict[int, tuple[str, Any]] = {}
        """The name and the handle of each variable that was differentiated, by the handle's `tensor_id`."""

    def knows(self, handles: Mapping[str, Any]) -> None:
        self.handles |= {internals.tensor_id(handle): (name, handle) for name, handle in handles.items()}

    def follow(self, results: Mapping[str, Any]) -> None:
        """Tell what became of the previous gradients, and go on with these."""
        thread, recorder = self._thread, self._recorder()
        gradients, thread.gradients = thread.gradients, {}
        if recorder is None:
            if self._monitor.tracing:
                self._out_of_sight(list(results))
            return
        named = list(self.handles.values())
        parameters = {node: name for name, handle in named if (node := recorder.find(handle)) is not None}
        clips = self._observer.gradient_index.clip_sites
        found = list(gradient_uses(recorder.builder.graph, gradients, parameters, (), clips))
        for handling in found or ([Handling("unused", list(gradients.values()))] if gradients else []):
            self._monitor.handled(handling)
        if len(thread.earlier) == _OVERLAPPING_CALLS:
            self._out_of_sight([name for name, kept in thread.earlier[0].items() if kept() is not None])
        marked = {name: node for name, each in results.items() if (node := recorder.mark(each)) is not None}
        counts = Counter(marked.values())  # In a + b, both get the very same tensor.
        thread.gradients = {node: name for name, node in marked.items() if counts[node] == 1}
        thread.names |= thread.gradients
        thread.earlier.append({name: weakref.ref(measuring.stored_values(results[name])) for name in marked})
        self._out_of_sight([name for name, node in marked.items() if counts[node] > 1])

    def forget(self) -> None:
        thread = self._thread
        if self._monitor.tracing:  # The recording ends early.
            self._out_of_sight(list(thread.gradients.values()))
        thread.gradients, thread.names = {}, {}
        thread.earlier.clear()
        self.handles.clear()

    def source_of(self, value: Any, is_multiple: bool = False) -> str | None:
        """The parameter whose gradient a tensor is, or is computed from, or else a multiple of."""
        gradient_index, recorder, gradients = (
            self._observer.gradient_index,
            self._recorder(),
            self._thread.names,
        )
        if name := gradient_index.source_of(value, is_multiple):
            return name
        if recorder is None or (node := recorder.find(measuring.stored_values(value))) is None:
            return None
        graph, first = recorder.builder.graph, next(iter(gradients), node)

        def inputs(each: int) -> Sequence[int]:
            is_open = each > first and (not is_multiple or graph.roles.get(each) in MULTIPLES)
            return graph.inputs[each] if is_open else ()

        return only_source(node, inputs, gradients.get)

    def _out_of_sight(self, names: Sequence[str]) -> None:
        """A gradient that is kept for later, or cannot be followed, may well be put to use."""
        if names:
            self._monitor.handled(Handling("read", names))


def gradient_uses(
    graph: Graph,
    gradients: Mapping[int, str],
    parameters: Mapping[int, str],
    results: Collection[int],
    clips: Collection[object],
) -> Iterator[Handling]:
    """What became of the gradients at these nodes, other than an update.

    `results` leave a function. `clips` are the sites that clip, which is no use of a gradient by itself.
    """
    later = range(min(gradients, default=len(graph)), len(graph))
    computed = descendants(gradients, later, graph.sources)
    used = {*results, *(source for node in computed for source in graph.sources(node))}
    readers = (node for node in computed if node not in gradients and graph.ops[node] != "identity")
    if not computed.isdisjoint(results) or any(site_of(graph.locations[n]) not in clips for n in readers):
        yield Handling("read", list(gradients.values()))
    for node in sorted(computed - used):
        if graph.roles.get(node) == "sum" and (names := _summed_in(graph, node, parameters)):
            yield Handling("dropped", names, graph.locations[node])


def _summed_in(graph: Graph, node: int, parameters: Mapping[int, str]) -> Sequence[str]:
    def copied(each: int) -> Sequence[int]:
        return graph.inputs[each] if graph.roles.get(each) == "scale" else ()

    return [parameters[each] for each in ancestors(graph.inputs[node], copied) if each in parameters]
