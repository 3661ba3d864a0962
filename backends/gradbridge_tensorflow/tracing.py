"""A diagnosis that is asked for inside a tf.function, as by `value_and_grad`. There are no values yet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradbridge.plugin import Experiment, Nudge, Problem, Run
from gradbridge_tensorflow import internals, tapes, variables
from gradbridge_tensorflow.trace import Trace
from gradbridge_tensorflow.walk import Walk


class TracingExperiment(Experiment, Run):
    """Traces the loss into a function that is never called, so the user's graph gains nothing."""

    repeatable = False

    def __init__(self, problem: Problem, parameters: Mapping[str, Any]) -> None:
        self.parameters = variables.described(problem.params, parameters)
        terms: dict[str, Any] = {}
        problem = replace(problem, loss=internals.translated(problem.loss))

        def loss() -> None:
            found, _ = problem.split(problem.call(problem.params), variables.shape_of)
            terms.update({name: tf.identity(term) for name, term in found.items()})
            tapes.Tapes(lambda: None).keep(tapes.Call([], list(parameters.values()), [], None, 0))

        trace = Trace()
        Walk(trace, tf.function(loss, autograph=False).get_concrete_function().graph).call([])
        trace.drop_shape_reads()
        find, self.graph = trace.calls[-1].node_of, trace.graph
        self.graph.terms = {name: node for name, term in terms.items() if (node := find(term)) is not None}
        self.graph.parameters = {
            name: node for name, v in parameters.items() if (node := find(v)) is not None
        }

    def run(self, nudge: Nudge | None = None) -> Run:
        return self

    def losses(self) -> None:
        return None

    def gradients(self) -> None:
        return None
