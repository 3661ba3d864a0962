"""Faults that begin after the traced steps, placed from autograd's own graph."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradbridge
from tests.backends.torch.test_watch import batch, mlp, train
from tests.support import blamed, problems

pytestmark = pytest.mark.filterwarnings("error::gradbridge.GradbridgeWarning")
LATE = 33


def only_finding(program, *arguments, **options):
    torch.manual_seed(0)
    with gradbridge.watch(**options) as watcher:
        program(*arguments)
    (finding,) = problems(watcher.reports[0])
    return finding


def late(head):
    """`head` gets the model's output, and 1 in the late step or else 0."""
    model = mlp(3)
    train(model, lambda step: head(model(batch()), float(step + 1 == LATE)), LATE + 3)


def log_of_negative(h, bad):
    shifted = h + 9 - 18 * bad
    logs = shifted.log()  # culprit
    return (logs * (h.square() + 1).log()).mean()


def log_of_zero(h, bad):
    logs = (h.sigmoid() * (1 - bad)).log()  # culprit
    return -(logs * 0.5).mean()


def root_of_negative(h, bad):
    shifted = h + 9 - 18 * bad
    root = shifted.sqrt()  # culprit
    return F.mse_loss(root.tanh(), h.detach())


def division_by_zero(h, bad):
    total = h.square().sum()
    share = total / (h.exp().sum() * (1 - bad))  # culprit
    return share + 1


def overflow(h, bad):
    large = h + 200 * bad
    grown = large.exp()  # culprit
    return (grown * h).mean()


def outside_the_domain(h, bad):
    cosine = h.tanh() / 2 + 2 * bad
    angle = cosine.acos()  # culprit
    return angle.mean()


def power_of_negative(h, bad):
    base = h + 9 - 18 * bad
    power = base**1.5  # culprit
    return power.mean()


def masked_row(h, bad):
    scores = h.masked_fill(torch.tensor([True, bool(bad), bool(bad)]), -math.inf)
    weights = scores.softmax(-1)  # culprit
    return (weights * h).sum()


def data_in_a_product(h, bad):
    weight = torch.tensor(2 - 4 * bad).log()  # culprit
    return (weight * h).square().mean()


def data_in_a_sum(h, bad):
    target = torch.full((8, 3), 2 - 4 * bad).log()  # culprit
    spread = (h - target).std()
    return spread + 1


def data_under_a_root(h, bad):
    offset = torch.full((8, 3), 2 - 4 * bad).log()  # culprit
    shifted = h.square() + offset
    return shifted.sqrt().mean()


def root_of_zero(h, bad):
    return (h * (1 - bad)).square().sum().sqrt()  # culprit


AT_ONCE = [
    log_of_negative,
    log_of_zero,
    root_of_negative,
    division_by_zero,
    overflow,
    outside_the_domain,
    power_of_negative,
    masked_row,
]


@pytest.mark.parametrize("head", AT_ONCE)
def test_the_graph_shows_the_line(head):
    finding = only_finding(late, head)
    assert finding.step == LATE and blamed(finding).endswith("# culprit")


@pytest.mark.parametrize("head", [data_in_a_product, data_in_a_sum, data_under_a_root, root_of_zero])
def test_no_line_rather_than_an_innocent_one(head):
    finding = only_finding(late, head)
    assert (finding.step, finding.location) == (LATE, None)
    assert blamed(only_finding(late, head, trace_at=LATE)).endswith("# culprit")


def test_one_nan_loss_with_finite_gradients_is_a_note():
    with gradbridge.watch() as watcher:
        late(lambda h, bad: (h + 9 - 18 * bad).log().mean())  # culprit
    (note,) = watcher.reports[0].findings
    assert (note.severity, note.step) == ("note", LATE) and blamed(note).endswith("# culprit")


def test_looking_at_the_graph_runs_no_checkpoint_again():
    runs = []

    def head(h, bad):
        return checkpoint(lambda h: runs.append(1) or log_of_negative(h, bad), h, use_reentrant=False)

    assert only_finding(late, head).step == LATE
    assert len(runs) == 2 * (LATE + 3)


@pytest.mark.parametrize("step", [1, 4, LATE])
@pytest.mark.parametrize(
    "is_bad",
    [torch.isnan, lambda loss: not loss.isfinite(), lambda loss: math.isnan(loss.item())],
    ids=["isnan", "isfinite", "item"],
)
def test_a_function_that_returns_at_its_first_nan(is_bad, step):
    def program():
        model = mlp(3)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for now in range(1, 60):
            loss = log_of_negative(model(batch()), float(now == step))
            if is_bad(loss):
                return
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    finding = only_finding(program)
    assert finding.step == step and blamed(finding).endswith("# culprit")


def test_a_batch_that_is_skipped_before_its_backward_pass():
    with gradbridge.watch() as watcher:
        model = mlp(3)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for now in range(60):
            loss = log_of_negative(model(batch()), float(now == LATE))
            if loss.isfinite():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    assert watcher.ok


@pytest.mark.parametrize("step", [4, LATE])
def test_a_distribution_that_rejects_its_mean(step):
    model = mlp(3)

    def loss(now):
        mean = (model(batch()) + (-9 if now + 1 == step else 9)).sqrt()  # culprit
        return -torch.distributions.Normal(mean, 1.0, validate_args=True).log_prob(torch.zeros(3)).mean()

    with pytest.raises(ValueError, match="loc"), gradbridge.watch() as watcher:
        train(model, loss, 60)
    (finding,) = problems(watcher.reports[0])
    assert finding.step == step and blamed(finding).endswith("# culprit")


def overwritten(h, bad):
    gate = h.sigmoid()  # culprit
    return (gate.add_(1) if bad else gate + 1).sum()


def test_a_backward_pass_that_raises_late():
    def program():
        with pytest.raises(RuntimeError, match="inplace operation"):
            late(overwritten)

    finding = only_finding(program)
    assert (finding.kind, finding.step) == ("backward_failed", LATE) and blamed(finding).endswith("# culprit")


def test_only_the_scaler_that_scaled_a_loss_counts():
    scaler, model = torch.amp.GradScaler("cpu", 64.0), nn.Linear(4, 1)
    scaler.scale(torch.ones(()))
    for scale in (lambda loss: loss, scaler.scale, lambda loss: scaler.scale(loss * 2) / 2):
        with gradbridge.watch() as watcher:
            model.zero_grad()
            loss = model(torch.ones(4)).sum()
            scale(loss).backward()
        (report,) = watcher.reports
        assert report.loss["total"] == pytest.approx(loss.item())
        assert report["weight"].gradient.norm == pytest.approx(2.0)


def test_a_layer_that_dies_is_not_excused_by_a_loss_that_began_far_off():
    def program():
        first, last, x = nn.Linear(4, 8), nn.Linear(8, 1), torch.randn(64, 4)
        optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.05)
        for step in range(1, 121):
            hidden = torch.relu(first(x) - 1e4 * (step >= 60))  # culprit
            optimizer.zero_grad()
            loss = F.mse_loss(last(hidden), x[:, :1]) + 1e4 * (step == 1)
            loss.backward()
            optimizer.step()

    finding = only_finding(program)
    assert (finding.kind, finding.step) == ("zeroed", 60) and blamed(finding).endswith("# culprit")
    assert sorted(finding.parameters) == ["first.bias", "first.weight", "last.weight"]


def dying_layer(every=1, factor=lambda step: 1.0):
    first, last, x = nn.Linear(4, 8), nn.Linear(8, 1, bias=False), torch.randn(64, 4)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], 0.01)
    for step in range(1, 121):
        hidden = torch.tanh(first(x))
        loss = F.mse_loss(last(hidden), x[:, :1]) * factor(step)  # culprit
        loss.backward()
        if step % every == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("every", "step"), [(1, 40), (8, 41), (8, 43), (8, 48)])
def test_a_loss_that_is_multiplied_by_zero_is_not_at_its_minimum_and_a_sum_hides_no_step(every, step):
    finding = only_finding(dying_layer, every, lambda number: float(number < step))
    assert (finding.kind, finding.step) == ("zeroed", step) and blamed(finding).endswith("# culprit")


def test_a_nan_that_is_masked_does_not_explain_an_error_about_a_file(tmp_path):
    def program():
        model, targets = mlp(3), torch.tensor([0.0, 1.0, math.nan])
        for step in range(LATE):
            errors = model(batch()) - targets
            if step == LATE - 1:
                (tmp_path / "missing").read_text()
            errors[:, :2].square().mean().backward()

    with pytest.raises(FileNotFoundError), gradbridge.watch() as watcher:
        program()
    assert not watcher.reports[0].findings


def test_a_late_loss_without_history_gets_the_call_that_places_it():
    def program():
        late(lambda h, bad: torch.tensor(h.sum().item()) if bad else h.square().mean())  # culprit

    def finding_of(**options):
        with (
            pytest.raises(RuntimeError, match="does not require grad"),
            gradbridge.watch(**options) as watcher,
        ):
            program()
        (finding,) = problems(watcher.reports[0])
        return finding

    assert f"watch(trace_at={LATE})" in finding_of().hint
    assert blamed(finding_of(trace_at=LATE)).endswith("# culprit")
