"""Diagnosing a TF1 graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import Experiment, Flow, Gradients, Graph, Nudge, Parameter, Problem, Run
from gradbridge_tensorflow import internals, sites, variables
from gradbridge_tensorflow.sessions import Evaluation, Shadow, ancestors, missing_inputs
from gradbridge_tensorflow.trace import Trace, node_of
from gradbridge_tensorflow.walk import VARIABLES, Walk

# Every variable has such readers, whether the model uses it or not.
_BOOKKEEPING = {
    *("Identity", "ReadVariableOp", "Save", "SaveV2", "SaveSlices", "NoOp", "Switch", "RefSwitch", "Merge"),
    *("If", "StatelessIf", "HistogramSummary", "ScalarSummary", "MergeSummary", "TensorSummaryV2"),
}


def terms_of(problem: Problem, graph: Any) -> tuple[dict[str, Any], Any]:
    with graph.as_default():
        terms, aux = problem.split(problem.call(problem.params), variables.shape_of)
        terms = {name: tf.convert_to_tensor(term) for name, term in terms.items()}
    if any(term.graph is not graph for term in terms.values()):
        raise UsageError(
            "The loss and the parameters belong to different graphs. Build both in one tf.Graph."
        )
    return terms, aux


def session_of(problem: Problem, graph: Any) -> Any:
    if problem.session is None:
        default = tf.compat.v1.get_default_session()
        return default if default is not None and default.graph is graph else None
    if getattr(problem.session, "graph", None) is not graph:
        raise UsageError("session= does not run the graph of these parameters. Pass a session of that graph.")
    return problem.session


def described(params: Any, named: Mapping[str, Any]) -> list[Parameter]:
    places = [sites.location_of(variables.storage_of(value).op) for value in named.values()]
    return [
        p._replace(location=place)
        for p, place in zip(variables.described(params, named), places, strict=True)
    ]


def traced(terms: Mapping[str, Any], named: Mapping[str, Any], trace: Trace | None = None) -> Trace:
    """The neutral graph of a loss, and of whatever else in its graph reads the parameters."""
    trace = trace or Trace()
    graph = next(iter(terms.values())).graph
    walk = Walk(trace, graph)
    needed = ancestors(terms.values())
    walk.add(operation for operation in graph.get_operations() if operation in needed)
    storage = {name: variables.storage_of(value) for name, value in named.items()}
    walk.add(_beside_the_loss(graph, {tensor.op for tensor in storage.values()}))
    trace.drop_shape_reads()
    trace.graph.terms = {name: node_of(walk.value(term)) for name, term in terms.items()}
    trace.graph.parameters = {n: node_of(walk.value(t)) for n, t in storage.items() if t.op in walk.values}
    trace.tensors = {
        node: op.outputs for op, values in walk.values.items() for node in values if isinstance(node, int)
    }
    return trace


def _beside_the_loss(graph: Any, parameters: Collection[Any]) -> list[Any]:
    """Forward operations that the loss does not need: discarded results, and writes that are run apart."""
    found = []
    backward: set[Any] = set()
    for operation in graph.get_operations():
        inputs = [tensor.op for tensor in operation.inputs]
        if internals.is_backward_operation(operation) or not backward.isdisjoint(inputs):
            backward.add(operation)
        elif operation.type not in _BOOKKEEPING and inputs:
            is_update = inputs[0] in parameters and "Assign" in operation.type
            is_slot = inputs[0].type in VARIABLES and operation.type.startswith(("Apply", "ResourceApply"))
            if not is_update and not is_slot:
                found.append(operation)
    return found


class SymbolicExperiment(Experiment, Run):
    repeatable = False

    def __init__(self, problem: Problem, graph: Any) -> None:
        self._variables = variables.named(problem.params)
        self.parameters = described(problem.params, self._variables)
        self._terms, _ = terms_of(problem, graph)
        self._feed, self._session = problem.feed, session_of(problem, graph)
        self._trace = traced(self._terms, self._variables)
        self.graph: Graph = self._trace.graph
        self._evaluation: Evaluation | None = None
        if (
            self._feed is None
            and problem.session is not None
            and not missing_inputs(self._terms.values(), {})
        ):
            self._feed = {}

    @property
    def caveats(self) -> Sequence[str]:  # type: ignore[override]
        is_initial = self._evaluation is not None and self._session is None
        initial = ["The variables have their initial values. Pass session= to use the current ones."]
        return [*internals.caveats(), *(initial if is_initial else [])]

    def run(self, nudge: Nudge | None = None) -> Run:
        return self

    def losses(self) -> Mapping[str, float] | None:
        return self._evaluated().losses if self._feed is not None else None

    def gradients(self) -> Gradients | None:
        return self._evaluated().gradients if self._feed is not None else None

    def flow(self) -> Flow | None:
        return self._evaluated().flow()

    def _evaluated(self) -> Evaluation:
        if self._evaluation is None:
            trainable = {p.name: self._variables[p.name] for p in self.parameters if not p.frozen}
            shadow = Shadow(self._trace, self._terms, trainable)
            self._evaluation = shadow.evaluate(self._feed or {}, self._session)
        return self._evaluation
