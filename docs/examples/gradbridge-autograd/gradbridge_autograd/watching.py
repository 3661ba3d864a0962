"""`gradbridge run`: the script's own gradient calls, and the optimizers of autograd.misc."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from autograd import differential_operators
from autograd.misc import optimizers
from autograd.tracer import isbox

from gradbridge.plugin import (
    TOTAL,
    Gradient,
    Monitor,
    Observation,
    Parameter,
    Pause,
    Pulse,
    Silence,
    Update,
    Weight,
    exact_norm,
    intercept,
    leaves,
    unique_names,
)
from gradbridge_autograd.tracing import LOCATOR, Trace

Original = Callable[..., Any]


def named(nesting: Any) -> dict[str, Any]:
    found = list(leaves(nesting))
    return dict(zip(unique_names(path for path, _ in found), (leaf for _, leaf in found), strict=True))


class Hooks:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.inside = monitor, Pause()
        self.parameters: list[Parameter] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            # grad, value_and_grad and their kin are all built on this function.
            stack.enter_context(intercept(differential_operators, "_make_vjp", self.make_vjp))
            for name in ("sgd", "rmsprop", "adam"):
                stack.enter_context(intercept(optimizers, name, self.optimize, aliases=True))
            yield

    def make_vjp(self, original: Original, function: Any, x: Any) -> Any:
        values = named(x)
        if self.inside or self.monitor.paused or any(map(isbox, values.values())):
            return original(function, x)  # A derivative inside a loss is part of that loss.
        trace = None
        if self.monitor.tracing and len(set(map(id, values.values()))) == len(values):
            with self.monitor.attempt("A gradient call"):
                trace = Trace(values, is_guest=True)
        with self.inside:
            vjp, loss = trace.make_vjp(function, x) if trace else original(function, x)

        def watched_vjp(cotangent: Any) -> Any:
            gradients = vjp(cotangent)
            with self.monitor.attempt("A gradient call"):  # Only our own work is guarded.
                self.report(values, loss, named(gradients), trace)
            self.monitor.step()  # Outside the guard, since --stop ends the script here.
            return gradients

        return watched_vjp, loss

    def report(self, values: Mapping[str, Any], loss: Any, gradients: Mapping[str, Any], trace: Any) -> None:
        norms = {name: exact_norm(gradient) for name, gradient in gradients.items()}
        total = float(np.sum(np.real(loss)))
        self.monitor.pulse(Pulse(all(map(math.isfinite, [total, *norms.values()])), total, norms))
        if not self.monitor.checking:
            return
        self.parameters = [Parameter(n, np.shape(v), np.result_type(v).name) for n, v in values.items()]
        measured = {name: Gradient(norm) for name, norm in norms.items()}
        observation = Observation(
            self.parameters,
            graph=trace and trace.graph,
            losses={TOTAL: total},
            gradients=measured,
            flow=trace and partial(trace.tables.flow, trace.graph, measured),
            weights={name: Weight.of(value) for name, value in values.items()},
            silence={name: Silence.of(g) for name, g in gradients.items() if np.ndim(g) and np.size(g)},
            location=LOCATOR.here(),
        )
        self.monitor.observe(observation)

    def optimize(self, original: Original, grad: Any, *args: Any, **kwargs: Any) -> Any:
        """Each call of `grad` is followed by one update."""
        location, rate = LOCATOR.here(), None
        with self.monitor.attempt("An optimizer"):
            bound = inspect.signature(inspect.getclosurevars(original).nonlocals["optimize"])
            rate = bound.bind(grad, *args, **kwargs).arguments.get("step_size")

        def describe() -> Update:
            rates = {} if rate is None else {parameter.name: rate for parameter in self.parameters}
            return Update(self.parameters, location, rates)

        def counted(*arguments: Any) -> Any:
            gradients = grad(*arguments)
            if not self.inside:
                self.monitor.update(location, describe)
            return gradients

        return original(counted, *args, **kwargs)
