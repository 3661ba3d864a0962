"""Hand-drawn graphs, and a backend that serves them, to test the core with no framework installed."""

import functools
from contextlib import nullcontext
from dataclasses import replace

import gradbridge
from gradbridge.plugin import (
    Backend,
    Experiment,
    Flow,
    Gradient,
    Graph,
    Location,
    Observation,
    Parameter,
    Run,
)

ROLES = {"add": "sum", "sub": "sum", "mul": "scale", "div": "quotient", "mean": "reduce", "stack": "stack"}


@functools.cache
def at(line, **fields):
    return Location("model.py", line, **fields)


class Sketch:
    """A graph in the making. Its parameters are attributes, and each operation's line is given."""

    def __init__(self, *names, frozen=()):
        self.graph = Graph()
        self.parameters = [
            Parameter(n, (2,), "float32", "not_trainable" if n in frozen else None) for n in names
        ]
        self.nodes = [self.graph.add_parameter(name) for name in names]
        self.gradients = self.losses = self.flow = None

    def op(self, name, line, *inputs):
        return self.graph.add(name, at(line), inputs, ROLES.get(name))

    def cut(self, cause, line, source, **options):
        node = self.graph.add(cause, line if isinstance(line, Location) else at(line))
        self.graph.cut(source, node, cause, **options)
        return node

    def ends(self, total=None, **terms):
        self.graph.terms = terms or {"total": total}
        return self

    def measures(self, loss=1.0, **norms):
        self.gradients = {name: Gradient(n) if isinstance(n, float) else n for name, n in norms.items()}
        self.losses = dict.fromkeys(self.graph.terms, loss)
        return self

    def flows(self, values, cotangents, contributions=None):
        self.flow = Flow(self.graph, values, cotangents, contributions or {})
        return self

    def observation(self, traced=True):
        whole = Observation(self.parameters, self.graph, self.losses, self.gradients, lambda: self.flow)
        return whole if traced else replace(whole, graph=None, flow=None)

    def report(self, **options):
        return gradbridge.diagnose(lambda sketch: sketch, self, **options)


class SketchRun(Run):
    def __init__(self, sketch):
        self.sketch, self.graph = sketch, sketch.graph

    def losses(self):
        return self.sketch.losses

    def gradients(self):
        return self.sketch.gradients


class SketchExperiment(Experiment):
    """The loss gets the sketch, with the nudge as an attribute, and returns a finished one."""

    def __init__(self, problem):
        self.problem, self.parameters = problem, problem.params.parameters

    def run(self, nudge=None):
        self.problem.params.nudge = nudge or (lambda _, value: value)
        return SketchRun(self.problem.call(self.problem.params))

    def flow(self):
        return self.run().sketch.flow

    def held_by(self, optimizer):
        return optimizer


class SketchBackend(Backend):
    name = "sketch"
    modules = ("tests.core.sketches",)
    monitor = None

    def owns(self, value):
        return isinstance(value, Sketch)

    def version(self):
        return "1.0"

    def experiment(self, problem):
        return nullcontext(SketchExperiment(problem))

    def watch(self, module, monitor):
        SketchBackend.monitor = monitor
        return nullcontext()


@gradbridge.hookimpl
def gradbridge_backend():
    return SketchBackend()


def healthy(*names):
    sketch = Sketch(*names)
    return sketch.ends(sketch.op("add", 9, *sketch.nodes)).measures(**dict.fromkeys(names, 1.0))


def with_cut(cut_names, other_names, line=3, cause="stop_gradient"):
    sketch = Sketch(*cut_names, *other_names)
    behind = sketch.cut(cause, line, sketch.op("matmul", 2, *sketch.nodes[: len(cut_names)]))
    sketch.ends(sketch.op("matmul", 9, behind, *sketch.nodes[len(cut_names) :]))
    return sketch.measures(**dict.fromkeys(other_names, 1.0))


def train(steps, **options):
    """Report each sketch as one step, the way a backend's hooks would."""
    monitor = SketchBackend.monitor
    for sketch in steps:
        if monitor.checking:
            monitor.observe(sketch.observation(monitor.tracing), **options)
        monitor.step()


def summary(report):
    return [(f.severity, f.kind, f.location and f.location.line, f.parameters) for f in report.findings]
