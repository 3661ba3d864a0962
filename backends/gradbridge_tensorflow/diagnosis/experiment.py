"""Choosing the route for a problem: eager, replicated or a TF1 graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from gradbridge.plugin import Experiment, Problem
from gradbridge_tensorflow.diagnosis import replicas
from gradbridge_tensorflow.diagnosis.eager import EagerExperiment
from gradbridge_tensorflow.diagnosis.in_function import TracingExperiment
from gradbridge_tensorflow.diagnosis.tf1 import SymbolicExperiment
from gradbridge_tensorflow.parameters import named_parameters
from gradbridge_tensorflow.tf1.graphs import graph_of


@contextmanager
def opened(problem: Problem) -> Iterator[Experiment]:
    parameters = named_parameters(problem.params)
    if (graph := graph_of(problem, parameters.values())) is not None:
        yield SymbolicExperiment(problem, graph)
        return
    if not tf.executing_eagerly():
        yield TracingExperiment(problem, parameters)
        return
    experiment = EagerExperiment(problem, parameters)
    with experiment.restoring(), replicas.distributed(experiment) as whole:
        yield whole
