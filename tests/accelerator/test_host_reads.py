"""What an accelerator forbids or pays for: reads during a capture, float64, and many or blocking reads."""

import pytest
import torch
from torch import nn

import gradbridge
from tests.support import blamed, problems

pytestmark = pytest.mark.filterwarnings("error::gradbridge.GradbridgeWarning")


def network(depth=3):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())]
    return nn.Sequential(*layers).to("sim"), torch.randn(4, 8).to("sim")


def square(model, x, step=0):
    return model(x).square().mean()


def train(steps, loss=square, depth=3):
    """Yields before each step."""
    model, x = network(depth)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        yield step
        optimizer.zero_grad()
        loss(model, x, step).backward()
        optimizer.step()


def reads_by_step(sim, steps, depth):
    counts = [sim.syncs.value for _ in train(steps, depth=depth)]
    return [after - before for before, after in zip(counts, [*counts[1:], sim.syncs.value], strict=True)]


@pytest.mark.parametrize("captured", [4, 40])
def test_nothing_is_read_during_a_capture(sim, monkeypatch, captured):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(sim.capturing.value))
    with gradbridge.watch() as watcher:
        for step in train(captured):
            sim.capturing.value = step == captured
        sim.capturing.value = 0
    assert sim.spoiled.value == 0
    assert watcher.ok and any("CUDA graph" in caveat for caveat in watcher.reports[0].caveats)


def test_a_tiny_gradient_needs_no_float64(sim):
    model, x = network()
    sim.no_double.value = 1

    def tiny(model, x):
        return square(model, x) * 1e-25

    assert {verdict.status for verdict in gradbridge.diagnose(tiny, model, x).parameters} == {"ok"}
    gradbridge.value_and_grad(tiny, model, x)
    with gradbridge.watch() as watcher:
        tiny(model, x).backward()
    assert {verdict.status for verdict in watcher.reports[0].parameters} == {"ok"}


def test_a_traced_step_reads_seldom_and_a_pulse_not_at_all(sim):
    with gradbridge.watch() as watcher:
        reads = reads_by_step(sim, 60, depth=24)
    assert watcher.ok and max(reads) < 20, reads
    assert reads[12:].count(0) > 35, reads


def test_a_healthy_diagnosis_reads_seldom(sim):
    model, x = network(24)
    before = sim.syncs.value
    assert gradbridge.diagnose(square, model, x).ok
    assert sim.syncs.value - before < 20


@pytest.mark.parametrize("late", [25, 28, 31])
def test_a_late_nan_gets_its_step_and_then_its_line(late):
    def loss(model, x, step):
        return (square(model, x) + (-9 if step == late else 9)).sqrt()  # culprit

    for options in ({}, {"trace_at": late}):
        with gradbridge.watch(**options) as watcher:
            list(train(60, loss))
        (finding,) = problems(watcher.reports[0])
        assert finding.step == late
        assert (finding.location is None and not options) or blamed(finding).endswith("# culprit")
