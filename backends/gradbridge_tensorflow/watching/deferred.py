"""Steps whose gradient call is seen only while a graph is built, and which then run out of sight.

The graph is never changed, since one more consumer of a tensor can change what gets fused, and so the last
bits. Values come from running the same operations again on copies of the variables, as seldom as possible.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradbridge.plugin import Gradient, Graph, Observation
from gradbridge_tensorflow.parameters import describe, is_variable
from gradbridge_tensorflow.watching.calls import Request, by_turn

if TYPE_CHECKING:
    from gradbridge_tensorflow.watching.observer import Observer

_UNMEASURED = (
    "A compiled step reads an iterator or calls Python, so its gradients were not measured. Zeros go unseen, "
    "and a NaN shows only in the weights. In a tf.function or in fit, --eager measures them."
)


class DeferredStep(ABC):
    is_heavy = False
    """Its variables are too large to be kept twice, so it is measured before it runs, on the real ones."""

    def __init__(self, observer: Observer, requests: Sequence[Request]) -> None:
        self.observer, self.requests = observer, requests
        self.turns = by_turn(requests)
        self.variables = {
            name: source
            for request in requests
            for name, source in request.sources.items()
            if request.results[name] is not None and is_variable(source)
        }
        self._graphs: list[Graph] | None = None
        self._is_measurable = True
        self._saw_nan = False

    @abstractmethod
    def describe(self) -> list[Graph]:
        """The graph of each request. Called once, at the first run."""

    @abstractmethod
    def measure(self, saved: Any, graphs: Sequence[Graph]) -> list[Observation | None] | None:
        """Run the step again from a saved state. None if that cannot be done, and for a call not reached."""

    @abstractmethod
    def weights(self) -> Mapping[str, float]:
        """The norm of each of `variables` now."""

    def run(self, execute: Callable[[], Any], save: Callable[[], Any]) -> Any:
        monitor, is_first = self.observer.monitor, self._graphs is None
        if not is_first and not monitor.checking:
            result = execute()
        else:
            waiting = monitor.waiting
            is_awaited = self._saw_nan or any(
                result is not None and name in waiting
                for request in self.requests
                for name, result in request.results.items()
            )
            saved = None
            if self._is_measurable and (is_first or is_awaited or monitor.tracing):
                with self.observer.working():
                    saved = save()
            if is_early := self.is_heavy and saved is not None:
                with self.observer.working():
                    self._review(saved, True)
            result = execute()
            if not is_early:
                with self.observer.working():
                    self._review(saved, is_first or is_awaited)
            self.observer.eager.expect_no_tape()
        for _ in self.turns:
            self.observer.step()
        return result

    def _review(self, saved: Any, is_wanted: bool) -> None:
        is_first = self._graphs is None
        if self._graphs is None:
            self._graphs = []  # Should it fail, it is not tried on every step.
            self._graphs = self.describe()
        if not (graphs := self._graphs):
            return
        spoiled = {name: norm for name, norm in self.weights().items() if not math.isfinite(norm)}
        measured = None
        if saved is not None and (is_wanted or spoiled):
            measured = self.measure(saved, graphs)
            self._is_measurable = measured is not None
            self._saw_nan = any(map(_has_nan, measured or ()))
        for index, (request, graph) in enumerate(zip(self.requests, graphs, strict=True)):
            if measured and (observation := measured[index]):
                self.observer.observe(request, graph, [observation])
            elif is_first:
                self.observer.observe(
                    request, graph, request.structural(graph, () if any(measured or ()) else [_UNMEASURED])
                )
        if is_first:
            self._compare(graphs)
        if spoiled and not measured:
            parameters = [describe(name, self.variables[name]) for name in spoiled]
            gradients = {name: Gradient(math.nan) for name in spoiled}
            self.observer.monitor.observe(Observation(parameters, gradients=gradients))

    def _compare(self, graphs: Sequence[Graph]) -> None:
        graph_of = {id(request): graph for request, graph in zip(self.requests, graphs, strict=True)}
        for turn in self.turns:
            if len(turn) > 1:
                views = [Observation(request.parameters(), graph_of[id(request)]) for request in turn]
                self.observer.monitor.compare_replicas(views)


def _has_nan(observation: Observation | None) -> bool:
    gradients = (observation and observation.gradients) or {}
    return any(isinstance(each, Gradient) and not math.isfinite(each.norm) for each in gradients.values())
