"""`diagnose` where a kernel sums in another order in each run, as `index_add` does on CUDA."""

import numpy as np
import pytest
import torch
from torch import nn

import gradbridge


def kinds(loss, seed):
    torch.manual_seed(0)
    model = nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 1), "probe": nn.Linear(8, 1)})
    x, index = torch.randn(2000, 8), torch.randint(4, (2000,))
    orders = np.random.default_rng(seed)  # Unlike a global generator, it is not rewound for a rerun.

    def whole(model):
        order = torch.from_numpy(orders.permutation(len(index)))
        pooled = torch.zeros(4, 8).index_add(0, index[order], model.a(x)[order])
        return loss(model, x, model.b(pooled).square().mean())

    assert len({whole(model).item() for _ in range(10)}) > 1
    return [finding.kind for finding in gradbridge.diagnose(whole, model).findings]


def logs_a_probe(model, x, fit):
    model.probe(x).mean().item()
    return fit


def cuts_a_penalty(model, x, fit):
    return fit + model.probe(x).mean() + model.a.weight.square().sum().item()


def logs_the_loss(model, x, fit):
    fit.item()
    return fit + model.probe(x).mean()


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (logs_a_probe, ["discarded"]),
        (cuts_a_penalty, ["dead_term"]),
        (logs_the_loss, []),
        (lambda model, x, fit: fit, ["never_read"]),
    ],
)
def test_the_order_of_a_sum_changes_no_verdict(loss, expected):
    for seed in range(5):
        assert kinds(loss, seed) == expected
