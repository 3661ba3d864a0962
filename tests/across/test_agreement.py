"""One bug gets one answer, whichever framework it is written in."""

import numpy as np
import pytest
from hypothesis import given

import gradbridge
from tests.across.programs import check_program, programs, seeded
from tests.backends.jax.blocks import BLOCKS as JAX
from tests.backends.tensorflow.blocks import BLOCKS as TENSORFLOW
from tests.backends.tensorflow.blocks import TRACED_BLOCKS as TRACED_TENSORFLOW
from tests.backends.theano.blocks import BLOCKS as PYTENSOR
from tests.backends.torch.blocks import BLOCKS as TORCH
from tests.support import python

EVERY = [TORCH, JAX, TENSORFLOW, TRACED_TENSORFLOW, PYTENSOR]
BUGS = {
    "stop_gradient": lambda b, a: b.cuts["stop_gradient"](a),
    "non_differentiable": lambda b, a: b.cuts["non_differentiable"](4.0 * a),  # Whole, however it rounds.
    "zeroed": lambda b, a: 1.0 + b.relu(-1.0 * a),
    "backward": lambda b, a: b.sqrt(a - 1.25),
    "forward": lambda b, a: b.log(-1.0 * a),
}


@seeded(30)
@given(programs())
def test_random_programs(program):
    first, *others = (check_program(program, blocks) for blocks in EVERY)
    assert others == [first] * len(others)


def comparable(report):
    """All of a report but the framework's name, its words for operations, and locations."""
    return (
        [
            (v.name, v.shape, v.dtype, v.status, v.cause, v.gradient and f"{v.gradient.norm:.3f}")
            for v in report.parameters
        ],
        [(f.kind, f.severity, f.message, f.parameters, f.likely) for f in report.findings],
        {term: f"{value:.3f}" for term, value in report.loss.items()},
        report.connectivity,
        (report.ok, report.structural, report.caveats),
    )


@pytest.mark.parametrize("kind", BUGS)
def test_the_same_bug_gives_the_same_report(kind):
    def report_in(blocks):
        def loss(p):
            hidden = BUGS[kind](blocks, p["encoder"])
            return {"fit": blocks.sum(blocks.tanh(0.25 * hidden * p["head"])), "size": blocks.sum(p["head"])}

        params = {name: blocks.parameter(np.float32([1.25, 1.75])) for name in ("encoder", "head", "idle")}
        return gradbridge.diagnose(blocks.wrap(loss), params, **blocks.options)

    first, *others = map(report_in, EVERY)
    assert first["encoder"].cause == kind
    assert [comparable(report) for report in others] == [comparable(first)] * len(others)


def test_mixed_frameworks_are_refused():
    params = [blocks.parameter(np.ones(2, np.float32)) for blocks in (TORCH, JAX)]
    with pytest.raises(gradbridge.UsageError, match=r"params\.0 belongs to torch; params\.1 belongs to jax"):
        gradbridge.diagnose(lambda p: p[0].sum(), params)


@pytest.mark.parametrize(
    ("framework", "parameter"),
    [
        ("torch", "torch.ones(2, requires_grad=True)"),
        ("jax", "jax.numpy.ones(2)"),
        ("pytensor", "pytensor.shared(numpy.ones(2))"),
    ],
)
def test_using_one_framework_loads_no_other(framework, parameter):
    done = python(
        "-c",
        f"import sys, numpy, gradbridge, {framework}\n"
        f"assert gradbridge.diagnose(lambda w: (w * w).sum(), {parameter}).ok\n"
        "print(*{'torch', 'jax', 'tensorflow', 'keras', 'pytensor'} & set(sys.modules))",
    )
    assert done.stdout.split() == [framework], done.stderr
