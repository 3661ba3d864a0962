"""Turning a script's gradient call into what the monitor is told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Flow, Gradients, Graph, Observation, Parameter, ancestors, swallowed
from gradbridge_tensorflow import internals
from gradbridge_tensorflow.parameters import describe, identity, is_variable
from gradbridge_tensorflow.tracing import rules, tapes
from gradbridge_tensorflow.tracing.tapes import GradientCall, TracedCall
from gradbridge_tensorflow.watching.intent import Owners
from gradbridge_tensorflow.watching.names import Names


@dataclass
class Request:
    """The parameters of one gradient call.

    A plain tensor is one if the call is about inputs alone, as in an attack, or if it got no gradient.
    """

    call: GradientCall
    sources: dict[str, Any]
    results: dict[str, Any]
    others: dict[str, Any]
    """The trainable variables that the tape watched, and that the call did not ask for."""

    @classmethod
    def of(cls, call: GradientCall, names: Names, owners: Owners) -> Request:
        trains = any(map(is_variable, call.sources))
        is_about_inputs = not trains and not call.is_inner
        pairs = [
            (source, result)
            for source, result in zip(call.sources, call.results, strict=True)
            if is_variable(source)
            or ((is_about_inputs or result is None) and isinstance(source, (tf.Tensor, tf.RaggedTensor)))
        ]
        sources = [source for source, _ in pairs]
        asked = set(map(identity, sources))
        watched = call.watched if trains and not tf.distribute.has_strategy() else ()
        if others := [v for v in watched if identity(v) not in asked and v.trainable]:
            owners.look_for([*others, *filter(is_variable, sources)])
            others = list(map(owners.as_in_model, others))
        every = names.of([*sources, *others])
        own = every[: len(sources)]
        return cls(
            call,
            dict(zip(own, sources, strict=True)),
            dict(zip(own, (result for _, result in pairs), strict=True)),
            dict(zip(every[len(sources) :], others, strict=True)),
        )

    @property
    def lacking(self) -> list[str]:
        return [name for name, result in self.results.items() if result is None]

    @property
    def inputs(self) -> list[str]:
        return [name for name, source in self.sources.items() if not is_variable(source)]

    def parameters(self) -> list[Parameter]:
        described = [describe(name, source) for name, source in self.sources.items()]
        return [p if self.results[p.name] is None else p._replace(frozen=None) for p in described]

    def view(self, graph: Graph, traced: TracedCall) -> Graph:
        seen = tapes.view(graph, traced, self.sources | self.others)
        if self.call.log is not None:
            self._drop_logging(seen, traced.node_at(self.call.log.switches[0]))
        return seen

    def measured(
        self,
        graph: Graph | None,
        loss: float | None,
        gradients: Gradients,
        flow: Callable[[], Flow | None] | None = None,
    ) -> Observation:
        def placed() -> Flow | None:
            with swallowed("placing a zero or a NaN"):
                # A Jacobian's gradient functions run in a vectorised graph, out of sight.
                return flow() if flow and not self.call.is_jacobian else None
            return None

        losses = None if loss is None else {"total": loss}
        return Observation(self.parameters(), graph, losses, gradients, placed, internals.caveats())

    def structural(self, graph: Graph, caveats: Sequence[str] = ()) -> list[Observation]:
        """What is known without values. That the framework gave None is a fact, whatever the graph says."""
        parameters = self.parameters()
        reached = [p for p in parameters if self.results[p.name] is not None]
        lacking = [p for p in parameters if self.results[p.name] is None]
        is_whole = all(parameter.name in graph.parameters for parameter in reached)
        found = [
            Observation(reached, graph if is_whole else None, caveats=caveats),
            Observation(lacking, graph, gradients={}),
        ]
        return [observation for observation in found if observation.parameters]

    def unrequested(self, graph: Graph) -> dict[str, Any]:
        """The other variables that the loss reaches."""
        reached = ancestors(graph.terms.values() if self.others else (), graph.inputs.__getitem__)
        return {name: v for name, v in self.others.items() if graph.parameters.get(name) in reached}

    def _drop_logging(self, graph: Graph, opened: int) -> None:
        """What left the framework before the tape was opened matters only if the tape misses a parameter."""
        read = {source for node in range(opened, len(graph)) for source in graph.sources(node)}
        is_missed = any(graph.parameters.get(name) not in read for name in self.lacking)
        graph.escapes = [
            node
            for node in graph.escapes
            if node >= opened or (is_missed and graph.ops[graph.sources(node)[0]] != rules.READ)
        ]


def by_turn(requests: Sequence[Request]) -> list[list[Request]]:
    """Group the calls that the replicas make in step with each other."""
    replicas: dict[int, list[Request]] = {}
    for request in requests:
        replicas.setdefault(request.call.replica, []).append(request)
    longest = max(map(len, replicas.values()), default=0)
    return [[own[turn] for own in replicas.values() if turn < len(own)] for turn in range(longest)]
