"""One untraced forward and backward pass, for `value_and_grad`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Differentiation, Problem
from gradbridge_tensorflow import internals, variables
from gradbridge_tensorflow.experiments import graph_of
from gradbridge_tensorflow.symbolic import terms_of


def differentiate(problem: Problem) -> Differentiation:
    trainable = variables.trainable(problem.params)
    if (graph := graph_of(problem, trainable.values())) is not None:
        return _symbolic(problem, graph, trainable)
    if not tf.executing_eagerly():
        problem = replace(problem, loss=internals.translated(problem.loss))
    with tf.GradientTape() as tape:
        tape.watch([value for value in trainable.values() if not variables.is_variable(value)])
        terms, aux = problem.split(problem.call(problem.params), variables.shape_of)
        value = _total(terms)
    trainable = trainable or variables.trainable(problem.params)  # The first call may have built the model.
    gradients = tape.gradient(value, list(trainable.values())) if trainable else []
    return Differentiation(value, aux, dict(zip(trainable, gradients, strict=True)), trainable)


def _symbolic(problem: Problem, graph: Any, trainable: Mapping[str, Any]) -> Differentiation:
    """The value and the gradients are tensors of the graph, for a v1 optimizer and the user's session."""
    terms, aux = terms_of(problem, graph)
    with graph.as_default():
        value = _total(terms)
        gradients = tf.gradients(value, list(trainable.values())) if trainable else []
    return Differentiation(value, aux, dict(zip(trainable, gradients, strict=True)), trainable)


def _total(terms: Mapping[str, Any]) -> Any:
    first, *rest = map(tf.convert_to_tensor, terms.values())
    return functools.reduce(operator.add, (tf.cast(term, first.dtype) for term in rest), first)
