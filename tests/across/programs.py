"""Random small programs with planted cuts, whose true verdicts follow from how they were built.

Every value stays at or above 1 and every operation is increasing, so no gradient is zero by accident.
"""

from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import gradbridge
from gradbridge.testing.conformance import is_blamed_on
from tests.support import assert_valid_json

PORTABLE_CAUSES = ("stop_gradient", "non_differentiable")


def seeded(examples=25):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


class Program(NamedTuple):
    """The values are the parameters, then one for each (operation, left, right). The loss sums `outputs`."""

    parameters: int
    instructions: list
    outputs: list

    def params(self, blocks):
        start = np.linspace(1.2, 2.3, 3 * self.parameters, dtype=np.float32).reshape(-1, 3)
        return {f"p{index}": blocks.parameter(row) for index, row in enumerate(start)}

    def loss(self, blocks):
        def loss(params):
            values = [params[f"p{index}"] for index in range(self.parameters)]
            for operation, left, right in self.instructions:
                if operation == "mean":
                    values.append(0.5 * (values[left] + values[right]))
                elif operation == "mix":
                    values.append(1.0 + blocks.tanh(0.25 * values[left] * values[right]))
                else:
                    values.append(blocks.cuts[operation](1.0 * values[left]))
            return sum(blocks.sum(blocks.tanh(0.25 * values[output])) for output in self.outputs)

        return loss

    def truth(self):
        """For each parameter, its status and the causes that may be blamed, from a list of all its paths."""
        paths = [{(f"p{index}", ())} for index in range(self.parameters)]
        for operation, left, right in self.instructions:
            if operation in ("mean", "mix"):
                paths.append(paths[left] | paths[right])
            else:
                paths.append({(name, (*cuts, operation)) for name, cuts in paths[left]})
        truth = {}
        for name in (f"p{index}" for index in range(self.parameters)):
            found = [cuts for output in self.outputs for start, cuts in paths[output] if start == name]
            fewest = min(map(len, found), default=None)
            status = "unused" if fewest is None else "blocked" if fewest else "ok"
            truth[name] = status, {cuts[0] for cuts in found if len(cuts) == fewest != 0}
        return truth


@st.composite
def programs(draw, causes=PORTABLE_CAUSES):
    parameters = draw(st.integers(2, 4))
    instructions, escaped = [], [False] * parameters
    for _ in range(draw(st.integers(2, 8))):
        operation = draw(st.sampled_from(["mean", "mix", "mix", *causes]))
        left, right = (len(escaped) - 1 - draw(st.integers(0, len(escaped) - 1)) for _ in range(2))
        if operation == "non_differentiable" and escaped[left]:
            operation = "mix"  # Rounding could hide that the escaped value matters.
        instructions.append((operation, left, right))
        escaped.append(operation == "left_framework" or escaped[left] or escaped[right])
    last = len(escaped) - 1
    return Program(parameters, instructions, sorted({last, draw(st.integers(parameters, last))}))


def check_program(program, blocks):
    """Compare the verdicts with the planted truth and the real gradients, and return them."""
    loss = program.loss(blocks)
    report = gradbridge.diagnose(blocks.wrap(loss), program.params(blocks), **blocks.options)
    real = blocks.gradients(loss, program.params(blocks))
    for name, (status, causes) in program.truth().items():
        verdict = report[name]
        norm = 0.0 if real[name] is None else np.linalg.norm(real[name])
        assert verdict.status == status, report
        assert (norm > 0) == (status == "ok"), report
        if status == "ok":
            np.testing.assert_allclose(verdict.gradient.norm, norm, rtol=1e-3)
        if status == "blocked":
            assert verdict.cause in causes, report
            assert is_blamed_on(verdict, blocks.cuts[verdict.cause]), report
    assert_valid_json(report)
    return {v.name: (v.status, v.cause if v.status == "blocked" else None) for v in report.parameters}
