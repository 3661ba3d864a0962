"""Watching TF1 graphs: a step is a session run that needs the results of a gradient call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import TOTAL, Graph, Observation, exact_norm, log_fallback, swallowed
from gradbridge_tensorflow import measuring
from gradbridge_tensorflow.parameters import is_variable, storage_of
from gradbridge_tensorflow.tf1 import graphs, sessions
from gradbridge_tensorflow.tracing import tapes
from gradbridge_tensorflow.tracing.builder import Builder
from gradbridge_tensorflow.tracing.walk import VARIABLES
from gradbridge_tensorflow.watching.calls import Request
from gradbridge_tensorflow.watching.deferred import DeferredStep

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

_MAX_FETCH_SETS = 256
_OUTSIDE_EFFECTS = ("PyFunc", "Iterator", "Queue", "Print", "Reader", "Stage")


def builder_of(request: Request, builder: Builder | None = None) -> Builder:
    return graphs.traced(_terms(request), request.sources, builder)


def variable_of(source: Any) -> Any:
    """A v1 optimizer differentiates with respect to the reference of a ref variable, not the variable."""
    if not tf.is_symbolic_tensor(source) or source.op.type not in VARIABLES:
        return source
    return next(iter(sessions.variables_among(source.graph, {source.op})), source)


def _terms(request: Request) -> dict[str, Any]:
    targets = request.call.targets
    return {TOTAL: targets[0]} if len(targets) == 1 else {str(i): each for i, each in enumerate(targets)}


class SessionSteps:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._steps: weakref.WeakKeyDictionary[Any, dict[Any, _SessionStep | None]] = (
            weakref.WeakKeyDictionary()
        )

    def run(self, original: Callable[..., Any], session: Any, fetches: Any, *rest: Any, **more: Any) -> Any:
        observer, step = self._observer, None
        if tapes.calls_in(session.graph) and not observer.is_working and not observer.monitor.paused:
            with observer.attempt():
                step = self._step_of(session, fetches)
        if step is None:
            return original(session, fetches, *rest, **more)
        feed = (rest[0] if rest else more.get("feed_dict")) or {}
        return step.run(lambda: original(session, fetches, *rest, **more), lambda: step.save(feed))

    def _step_of(self, session: Any, fetches: Any) -> _SessionStep | None:
        known = self._steps.setdefault(session, {})
        flat = [measuring.stored_values(each) for each in tf.nest.flatten(fetches)]
        key = tuple(str(getattr(each, "name", each)) for each in flat)
        if key not in known:
            needed = sessions.ancestors(_elements(session.graph, flat))
            requests = [call.note for call in tapes.calls_in(session.graph) if _is_needed(call.note, needed)]
            # Beside a call that trains, the gradient of an input is part of the loss, as in a penalty.
            requests = [r for r in requests if r.lacking or len(r.inputs) < len(r.sources)] or requests
            same = (
                step
                for step in known.values()
                if step and list(map(id, step.requests)) == list(map(id, requests))
            )
            step = next(same, None) or (_SessionStep(self._observer, requests, session) if requests else None)
            if len(known) >= _MAX_FETCH_SETS:
                known.clear()
            known[key] = step
        return known[key]


def _elements(graph: Any, fetches: Sequence[Any]) -> list[Any]:
    found = []
    for fetch in fetches:
        with swallowed("finding a fetch"):  # The session itself says what is wrong with it.
            found.append(graph.as_graph_element(fetch))
    return found


def _is_needed(request: Request, needed: set[Any]) -> bool:
    results = map(measuring.stored_values, request.results.values())
    return any(result is not None and result.op in needed for result in results)


class _SessionStep(DeferredStep):
    def __init__(self, observer: Observer, requests: Sequence[Request], session: Any) -> None:
        super().__init__(observer, requests)
        self._session = weakref.proxy(session)
        self._traces = [builder_of(request) for request in requests]
        self._shadows: list[sessions.Shadow] | None = None

    def save(self, feed: Mapping[Any, Any]) -> Any:
        targets = [target for request in self.requests for target in request.call.targets]
        needed = sessions.ancestors(targets)
        has_effects = any(word in operation.type for operation in needed for word in _OUTSIDE_EFFECTS)
        if has_effects or sessions.is_tied(needed) or not all(r.call.is_plain for r in self.requests):
            return None
        wanted = sessions.variables_among(self._session.graph, needed)
        values = sessions.current_values(self._session, wanted)
        return feed, {name: np.array(value) for name, value in values.items()}

    def describe(self) -> list[Graph]:
        for request in self.requests:
            updated = [name for name, result in request.results.items() if result is not None]
            self.observer.hold(updated + [n for n in request.lacking if not _is_synced(request.sources[n])])
        return [builder.graph for builder in self._traces]

    def weights(self) -> Mapping[str, float]:
        values = sessions.current_values(self._session, list(self.variables.values()))
        return {name: exact_norm(values[v.name]) for name, v in self.variables.items() if v.name in values}

    def measure(self, saved: Any, views: Sequence[Graph]) -> list[Observation | None] | None:
        feed, values = saved
        if self._shadows is None:
            pairs = zip(self._traces, self.requests, strict=True)
            self._shadows = [sessions.Shadow(builder, _terms(r), r.sources) for builder, r in pairs]
        found: list[Observation | None] = []
        for shadow, request, graph in zip(self._shadows, self.requests, views, strict=True):
            try:
                losses, gradients, flow = shadow.evaluate(feed, None, values)
            except (UsageError, tf.errors.OpError):  # The gradients may need less of a feed than the loss.
                log_fallback("a session's step is not measured")
                return None
            found.append(Observation(request.parameters(), graph, losses, gradients, flow))
        return found


def _is_synced(variable: Any) -> bool:
    """`minimize` is given every trainable variable, a target network's too. The script assigns to those."""
    if not is_variable(variable):
        return False
    writers = [op for op in storage_of(variable).consumers() if op.type.startswith("Assign")]
    return any(op is not variable.initializer and not op.name.startswith("save") for op in writers)
