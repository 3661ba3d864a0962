"""nn.DataParallel with one and two replicas. Only CUDA's own copy kernels are stood in for."""

import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm

import gradbridge
from tests.support import blamed, problems

KERNELS = {
    "broadcast_coalesced": lambda tensors, devices, *_: [
        [tensor.clone() if index else tensor.detach() for tensor in tensors] for index in range(len(devices))
    ],
    "reduce_add_coalesced": lambda groups, *_: tuple(sum(g[1:], g[0]) for g in zip(*groups, strict=True)),
    "scatter": lambda tensor, devices, sizes, dim, streams=None: tuple(
        chunk.clone() for chunk in tensor.chunk(len(devices), dim)
    ),
    "gather": lambda tensors, dim, destination: torch.cat(tensors, dim),
}


def as_kernel(function):
    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return function(*args, **kwargs)

    return run


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    for name, function in KERNELS.items():
        monkeypatch.setattr(comm, name, as_kernel(function))
    monkeypatch.setattr(sys.modules["torch.nn.parallel.data_parallel"], "_check_balance", lambda ids: None)


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.encoder, self.norm, self.head = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, x):
        h = self.encoder(x)
        if self.fault == "stop_gradient":
            h = h.detach()  # stop_gradient
        if self.fault == "forward":
            h = torch.where(h > 0, h.sqrt(), h)  # forward
        return self.head(self.norm(h))


@pytest.mark.parametrize("devices", [[0], [0, 0]])
@pytest.mark.parametrize("fault", [None, "stop_gradient", "forward"])
def test_lines_inside_the_replicas(fault, devices):
    torch.manual_seed(0)
    model, x = nn.DataParallel(Net(fault).to("sim"), devices), torch.randn(8, 4).to("sim")

    def loss(model):
        return (model(x) - 1).square().mean()

    diagnosis = gradbridge.diagnose(loss, model)
    assert not model.module.norm.running_mean.cpu().any()
    with gradbridge.watch() as watcher:
        for _ in range(3):
            model.zero_grad()
            loss(model).backward()
    for report in (diagnosis, *watcher.reports):
        found = [(finding.kind, blamed(finding).rpartition("# ")[2]) for finding in problems(report)]
        assert found == ([(fault, fault)] if fault else []), report
