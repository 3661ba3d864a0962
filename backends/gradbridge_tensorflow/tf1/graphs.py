"""The loss, the parameters and the neutral graph of a TF1 graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import Parameter, Problem, leaves
from gradbridge_tensorflow import internals
from gradbridge_tensorflow.losses import shape_of
from gradbridge_tensorflow.parameters import describe_all, storage_of
from gradbridge_tensorflow.tf1.sessions import ancestors
from gradbridge_tensorflow.tracing import places
from gradbridge_tensorflow.tracing.builder import Builder, node_of
from gradbridge_tensorflow.tracing.walk import VARIABLES, Walk

# Every variable has such readers, whether the model uses it or not.
_BOOKKEEPING = {
    *("Identity", "ReadVariableOp", "Save", "SaveV2", "SaveSlices", "NoOp", "Switch", "RefSwitch", "Merge"),
    *("If", "StatelessIf", "HistogramSummary", "ScalarSummary", "MergeSummary", "TensorSummaryV2"),
}


def graph_of(problem: Problem, parameters: Any) -> Any:
    """The TF1 graph that a problem lives in, or None if it is eager. Rejects what is neither."""
    if not callable(problem.loss):
        symbolic = [leaf for _, leaf in leaves(problem.loss) if tf.is_symbolic_tensor(leaf)]
        if not symbolic and any(isinstance(leaf, tf.Tensor) for _, leaf in leaves(problem.loss)):
            raise UsageError(
                "The loss is an eager tensor, which keeps no record of how it was computed. Pass a function "
                "that computes it, as in diagnose(lambda model: ..., model)."
            )
    first = storage_of(next(iter(parameters), None))
    if tf.is_symbolic_tensor(first) and not first.graph.building_function:
        return first.graph
    if not callable(problem.loss):
        problem.split(problem.loss, shape_of)
        raise UsageError(
            "The loss is symbolic, but the parameters are eager. Pass a function that computes it."
        )
    problem.refuse_feed("An eager TensorFlow loss")
    return None


def terms_of(problem: Problem, graph: Any) -> tuple[dict[str, Any], Any]:
    with graph.as_default():
        terms, aux = problem.split(problem.call(problem.params), shape_of)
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
    locations = [places.location_of(storage_of(value).op) for value in named.values()]
    return [
        p._replace(location=location)
        for p, location in zip(describe_all(params, named), locations, strict=True)
    ]


def traced(terms: Mapping[str, Any], named: Mapping[str, Any], builder: Builder | None = None) -> Builder:
    """The neutral graph of a loss, and of whatever else in its graph reads the parameters."""
    builder = builder or Builder()
    graph = next(iter(terms.values())).graph
    walk = Walk(builder, graph)
    needed = ancestors(terms.values())
    walk.add(operation for operation in graph.get_operations() if operation in needed)
    storage = {name: storage_of(value) for name, value in named.items()}
    walk.add(_beside_the_loss(graph, {tensor.op for tensor in storage.values()}))
    builder.drop_shape_reads()
    builder.graph.terms = {name: node_of(walk.value(term)) for name, term in terms.items()}
    builder.graph.parameters = {n: node_of(walk.value(t)) for n, t in storage.items() if t.op in walk.values}
    builder.tensors = {
        node: op.outputs for op, values in walk.values.items() for node in values if isinstance(node, int)
    }
    return builder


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
