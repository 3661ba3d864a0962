"""The parameters of a loss, and its runs."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import autograd
import numpy as np
from autograd.tracer import getval

from gradbridge import UsageError
from gradbridge.plugin import (
    Experiment,
    Failure,
    Flow,
    Gradient,
    Gradients,
    Nudge,
    Parameter,
    Problem,
    Run,
    describe_error,
    exact_norm,
    isolate_failures,
    leaves,
    replace_leaves,
    unique_names,
)
from gradbridge_autograd.tracing import LOCATOR, Trace


def shape_of(value: Any) -> tuple[int, ...] | None:
    return np.shape(getval(value)) if isinstance(getval(value), (np.ndarray, np.generic, float)) else None


class AutogradExperiment(Experiment):
    def __init__(self, problem: Problem) -> None:
        if problem.bare or not callable(problem.loss):
            raise UsageError("autograd differentiates functions. Pass one that takes the parameters.")
        self.problem = problem
        paths, values = zip(*leaves(problem.params), strict=True)
        self.values = dict(zip(unique_names(paths), map(np.array, values), strict=True))
        self.parameters = [
            Parameter(name, v.shape, v.dtype.name, None if v.dtype.kind in "fc" else "integer_dtype")
            for name, v in self.values.items()
        ]
        self.trainable = {p.name: self.values[p.name] for p in self.parameters if not p.frozen}

    def terms(self, replacements: Mapping[str, Any]) -> dict[str, Any]:
        params = replace_leaves(self.problem.params, {**self.values, **replacements}.values())
        return self.problem.split(self.problem.call(params), shape_of)[0]

    def run(self, nudge: Nudge | None = None) -> Run:
        return AutogradRun(self, self.trainable, nudge)

    def run_shifted(self, names: Sequence[str]) -> Run:
        """getval leaves no trace, so only this shows whether a parameter that seems unused really is."""
        return AutogradRun(self, self.trainable | {name: 1.5 * self.values[name] + 1 for name in names})

    def flow(self) -> Flow:
        run = AutogradRun(self, self.trainable)
        with suppress(Exception):  # A rule that raises has been reported already.
            run.trace.backward(sum(run.terms.values()))
        return run.trace.tables.flow(run.graph, run.gradients())


class AutogradRun(Run):
    def __init__(
        self, experiment: AutogradExperiment, values: Mapping[str, Any], nudge: Nudge | None = None
    ) -> None:
        self.experiment, self.trace = experiment, Trace(values, nudge)
        self.graph, self.terms = self.trace.graph, self.trace.call(experiment.terms, values)
        for name, term in self.terms.items():
            self.trace.add_term(name, term)

    def losses(self) -> dict[str, float]:
        return {name: np.real(getval(term)).item() for name, term in self.terms.items()}

    def gradients(self) -> Gradients:
        return isolate_failures(list(self.experiment.trainable), self._measure, self._explain)

    def _measure(self, names: Sequence[str]) -> Gradients:
        chosen = {name: self.experiment.values[name] for name in names}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Output seems independent")  # The report says why.
            grads = autograd.grad(lambda values: sum(self.experiment.terms(values).values()))(chosen)
        return {name: Gradient(exact_norm(gradient)) for name, gradient in grads.items()}

    def _explain(self, error: Exception) -> Failure:
        cause: Any = "no_gradient_rule" if isinstance(error, NotImplementedError) else "backward_failed"
        return Failure(cause, None, LOCATOR.of_error(error), describe_error(error))
