"""One untraced forward and backward pass, for `value_and_grad`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradbridge import NamedGradients
from gradbridge.plugin import Differentiation, Problem
from gradbridge_keras.trees import register_gradients_with_keras
from gradbridge_tensorflow import internals
from gradbridge_tensorflow.losses import shape_of, total_of
from gradbridge_tensorflow.parameters import is_variable, trainable_parameters
from gradbridge_tensorflow.tf1.graphs import graph_of, terms_of

# A function that takes gradients and calls pairs() must be traced anew for another model's.
internals.trace_mapping_by(NamedGradients, lambda gradients: _variable_identities(gradients.layout().source))


def differentiate(problem: Problem) -> Differentiation:
    register_gradients_with_keras()
    trainable = trainable_parameters(problem.params)
    if (graph := graph_of(problem, trainable.values())) is not None:
        return _symbolic(problem, graph, trainable)
    if not tf.executing_eagerly():
        problem = replace(problem, loss=internals.translated(problem.loss))
    with tf.GradientTape() as tape:
        tape.watch([value for value in trainable.values() if not is_variable(value)])
        terms, aux = problem.split(problem.call(problem.params), shape_of)
        value = total_of(terms)
        root = problem.scaled(value)
    trainable = trainable or trainable_parameters(problem.params)  # The first call may have built the model.
    gradients = tape.gradient(root, list(trainable.values())) if trainable else []
    return _result(value, aux, gradients, trainable)


def _symbolic(problem: Problem, graph: Any, trainable: Mapping[str, Any]) -> Differentiation:
    """The value and the gradients are tensors of the graph, for a v1 optimizer and the user's session."""
    terms, aux = terms_of(problem, graph)
    with graph.as_default():
        value = total_of(terms)
        gradients = tf.gradients(problem.scaled(value), list(trainable.values())) if trainable else []
    return _result(value, aux, gradients, trainable)


def _result(value: Any, aux: Any, gradients: list[Any], trainable: Mapping[str, Any]) -> Differentiation:
    by_name = dict(zip(trainable, gradients, strict=True))
    return Differentiation(value, aux, by_name, trainable, is_scaled=True, is_rebuilt_from_keys=True)


def _variable_identities(source: Differentiation | None) -> object:
    return source and [id(variable) for variable in source.variables.values()]
