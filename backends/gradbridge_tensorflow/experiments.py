"""Choosing the route for a problem: eager, replicated or a TF1 graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from gradbridge import UsageError
from gradbridge.plugin import Experiment, Problem, leaves
from gradbridge_tensorflow import replicas, variables
from gradbridge_tensorflow.eager import EagerExperiment
from gradbridge_tensorflow.symbolic import SymbolicExperiment
from gradbridge_tensorflow.tracing import TracingExperiment


def graph_of(problem: Problem, parameters: Any) -> Any:
    """The TF1 graph that a problem lives in, or None if it is eager. Rejects what is neither."""
    if not callable(problem.loss):
        symbolic = [leaf for _, leaf in leaves(problem.loss) if tf.is_symbolic_tensor(leaf)]
        if not symbolic and any(isinstance(leaf, tf.Tensor) for _, leaf in leaves(problem.loss)):
            raise UsageError(
                "The loss is an eager tensor, which keeps no record of how it was computed. Pass a function "
                "that computes it, as in diagnose(lambda model: ..., model)."
            )
    first = variables.storage_of(next(iter(parameters), None))
    if tf.is_symbolic_tensor(first) and not first.graph.building_function:
        return first.graph
    if not callable(problem.loss):
        problem.split(problem.loss, variables.shape_of)
        raise UsageError(
            "The loss is symbolic, but the parameters are eager. Pass a function that computes it."
        )
    problem.refuse_feed("An eager TensorFlow loss")
    return None


@contextmanager
def opened(problem: Problem) -> Iterator[Experiment]:
    parameters = variables.named(problem.params)
    if (graph := graph_of(problem, parameters.values())) is not None:
        yield SymbolicExperiment(problem, graph)
        return
    if not tf.executing_eagerly():
        yield TracingExperiment(problem, parameters)
        return
    experiment = EagerExperiment(problem, parameters)
    with experiment.restoring(), replicas.distributed(experiment) as whole:
        yield whole
