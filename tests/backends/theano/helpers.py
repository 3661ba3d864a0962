import numpy as np

import gradbridge
from tests.backends.theano.installed import Op, library, tt


def shared(name, *shape, seed=0):
    """Values between 0.5 and 1.5."""
    rng = np.random.RandomState(seed + sum(map(ord, name or "")))
    return library.shared(np.asarray(0.5 + rng.rand(*shape)), name=name)


def verdicts(report):
    return {v.name: f"{v.status}/{v.cause}" if v.cause else v.status for v in report.parameters}


def real_gradients(loss, params, feed=None, **options):
    feed = feed or {}
    gradients = library.grad(loss, list(params), disconnected_inputs="ignore", **options)
    mode = library.compile.get_default_mode().excluding("inplace", "fusion", "scan")  # They only cost time.
    return library.function(list(feed), gradients, mode, on_unused_input="ignore")(*feed.values())


def assert_matches_grad(loss, params, feed=None):
    """The report has no problem, and its norms are those of a compiled `grad`."""
    report = gradbridge.diagnose(loss, params, feed=feed or {})
    assert report.ok and not report.structural, report
    for verdict, real in zip(report.parameters, real_gradients(loss, params, feed), strict=True):
        dense = real.toarray() if hasattr(real, "toarray") else real
        np.testing.assert_allclose(verdict.gradient.norm, np.linalg.norm(np.ravel(dense)), rtol=1e-5)
    assert gradbridge.diagnose(loss, params).ok
    return report


class Double(Op):
    """An op without a gradient rule."""

    def make_node(self, x):
        x = tt.as_tensor_variable(x)
        return library.graph.basic.Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


class DoubleWithRule(Double):
    def __init__(self, rule):
        self.rule = rule

    def L_op(self, inputs, outputs, cotangents):
        return [self.rule(inputs[0], cotangents[0])]
