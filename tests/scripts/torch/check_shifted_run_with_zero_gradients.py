"""A backend that reports real zeros still gets run_shifted, and so `unknown` instead of `never_read`."""

# process: own
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import gradbridge
from gradbridge.plugin import TOTAL, Backend, Experiment, Gradient, Graph, Parameter


def run_with(a, missing):  # The loss is stop_gradient(a) * b, and the trace missed the stop_gradient.
    graph = Graph()
    graph.add_parameter("a")
    graph.terms[TOTAL] = graph.add("multiply", None, [graph.add_parameter("b")])
    return SimpleNamespace(
        graph=graph,
        offer_rules=lambda verifier: None,
        losses=lambda: {TOTAL: a},
        gradients=lambda: {"a": missing, "b": Gradient(a)},
    )


class Toy(Backend):
    name, modules, owns = "toy", ("json",), lambda self, value: False

    def experiment(self, problem):
        class Trial(Experiment):
            parameters = (Parameter("a", (), "float32"), Parameter("b", (), "float32"))

            def run(self, nudge=None):
                return run_with(1.0, problem.args[0])

            def run_shifted(self, names):
                return run_with(2.0 if "a" in names else 1.0, problem.args[0])

        return nullcontext(Trial())


class Plugin:
    gradbridge_backend = gradbridge.hookimpl(lambda self: Toy())


gradbridge.register(Plugin())
seen = [
    gradbridge.diagnose(lambda p, _: 0, {"a": 1.0, "b": 1.0}, g, backend="toy")["a"].status
    for g in (None, Gradient(0.0))
]
print("with None, with a zero norm:", seen)
sys.exit(0 if seen == ["unknown", "unknown"] else 1)
