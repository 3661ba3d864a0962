"""A tensor's hook changes the gradient after the operation that sent it, which is then not to blame."""

import pytest
import torch
from torch import nn

import gradbridge
from tests.support import blamed, problems


def judged(on_first=None, on_hidden=None, on_all=None, flaw=lambda hidden: 0, **options):
    torch.manual_seed(0)
    first, last, x = nn.Linear(4, 8), nn.Linear(8, 1), torch.randn(16, 4)
    parameters = [*first.parameters(), *last.parameters()]
    for parameter in parameters if on_all else first.parameters() if on_first else ():
        parameter.register_hook(on_all or on_first)
    optimizer = torch.optim.SGD(parameters, 0.05)
    with gradbridge.watch(**options) as watcher:
        for _ in range(12):
            hidden = first(x).tanh()
            if on_hidden:
                hidden.register_hook(on_hidden)
            output = last(hidden)
            optimizer.zero_grad()
            ((output - 1).square().mean() + flaw(output)).backward()
            optimizer.step()
    return watcher.reports[0]


def nothing(gradient):
    return gradient * 0


def spoil(gradient):
    return gradient / 0 * 0


def scrub(gradient):
    return gradient.nan_to_num(0, 0, 0)


@pytest.mark.parametrize("hook", [nothing, torch.zeros_like])
def test_a_layer_that_a_hook_freezes_is_a_note(hook):
    (finding,) = judged(on_first=hook).findings
    assert (finding.kind, finding.severity, finding.op) == ("zeroed", "note", "register_hook")


@pytest.mark.parametrize(
    ("hooks", "kind"),
    [
        ({"on_all": nothing}, "zeroed"),
        ({"on_hidden": nothing}, "zeroed"),
        ({"on_first": spoil}, "backward"),
        ({"on_hidden": spoil}, "backward"),
    ],
)
def test_the_hook_is_named_for_the_zeros_and_the_nan_that_it_makes(hooks, kind):
    (finding,), (hook,) = problems(judged(**hooks)), hooks.values()
    assert finding.kind == kind and blamed(finding) == f"def {hook.__name__}(gradient):"


def test_a_hook_that_hides_a_nan_in_each_step_is_said_to():
    (finding,) = problems(judged(on_all=scrub, flaw=lambda output: (output * 0).sum().sqrt()))
    assert "scrub" in blamed(finding) and "NaN or Inf when it reaches a hook" in finding.detail


def test_a_hook_that_only_looks_takes_no_blame():
    def flaw(output):
        return (output * 0).sum().sqrt()

    (finding,) = problems(judged(on_all=lambda _: None, on_hidden=lambda _: None, flaw=flaw))
    assert finding.kind == "backward" and "sqrt" in blamed(finding)


def test_diagnose_names_it_too():
    layer = nn.Linear(4, 1)
    layer.weight.register_hook(spoil)
    (finding,) = gradbridge.diagnose(lambda: layer(torch.ones(2, 4)).sum(), layer).findings
    assert blamed(finding) == "def spoil(gradient):"
