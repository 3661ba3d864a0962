"""diagnose, densify and value_and_grad on two ranks. Run under torchrun; it fails by an assertion."""

import math
import os

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradbridge
from gradbridge_torch.examples import EXAMPLES


class Net(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4, sparse=sparse)
        self.side = nn.Linear(4, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, x, fault=None):
        h = self.table(x)
        if fault != "skip":
            side = self.side(h)
            h = h + (side.detach() if fault == "detach" else (side - 99).sqrt() if fault == "nan" else side)
        return self.head(h).square().mean()


def batch(rank):
    return torch.tensor([1, 1, 2 + rank])


def loss(model, fault=None):
    return model(batch(RANK), fault)


def ddp(**options):
    return nn.parallel.DistributedDataParallel(Net(**options))


def fsdp():
    model = Net()
    fully_shard(model.side)
    return fully_shard(model)


def assert_true_gradients(model):
    report = gradbridge.diagnose(loss, model)
    assert report.ok and list(report) == list(EXPECTED), report
    assert all(parameter.grad is None for parameter in model.parameters())
    grads = gradbridge.value_and_grad(loss, model)[1]
    for name, gradient in EXPECTED.items():
        assert report[name].gradient.norm == pytest.approx(float(gradient.norm()), rel=1e-5)
        torch.testing.assert_close(grads[name], gradient)


def check_engine(model):
    assert_true_gradients(model)
    (finding,) = gradbridge.diagnose(loss, model, "skip").findings
    assert (finding.kind, finding.parameters) == ("never_read", ("side.weight", "side.bias")), finding
    for fault, reason in [("skip", "unused/never_read"), ("detach", "blocked/stop_gradient")]:
        report = gradbridge.diagnose(loss, model, fault if RANK == 1 else None)
        (finding,) = (finding for finding in report.findings if finding.severity != "note")
        assert (finding.kind, finding.parameters) == ("rank_mismatch", ("side.weight", "side.bias")), report
        assert f"rank 1: {reason}" in finding.message, report
    report = gradbridge.diagnose(loss, model, "nan" if RANK == 1 else None)
    assert report["side.bias"].op == "sqrt" and math.isnan(report.loss["total"]), report
    with pytest.raises(IndexError):
        gradbridge.diagnose(lambda model: model(torch.tensor([99])), model)
    assert_true_gradients(model)


def check_tensor_parallel():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(3, 4)
    expected = gradbridge.value_and_grad(lambda: model(x).square().sum(), model)[1]
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    report = gradbridge.diagnose(lambda: model(x).square().sum(), model)
    assert not report.findings, report
    model(x).square().sum().backward()
    dense = gradbridge.densify({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, gradient in expected.items():
        assert report[name].gradient.norm == pytest.approx(float(gradient.norm()), rel=1e-5)
        torch.testing.assert_close(dense[name], gradient)
    assert gradbridge.densify(DTensor.from_local(torch.ones(1), mesh, [Partial()]), to="numpy") == 2


def check_absent_rank(model):
    if RANK == 0:
        os.environ["GRADBRIDGE_RANK_TIMEOUT"] = "0.3"
        with pytest.raises(gradbridge.RankTimeoutError, match="rank 1 never arrived"):
            gradbridge.diagnose(loss, model)
        del os.environ["GRADBRIDGE_RANK_TIMEOUT"]
        assert gradbridge.diagnose(loss, Net()).ok  # A model of one rank waits for nobody.
    distributed.barrier()
    assert_true_gradients(model)


def check_tools_across_shards():
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(15.0).reshape(5, 3)
    grads = [
        distribute_tensor(whole, mesh, [Shard(0)]),  # Three rows and two.
        distribute_tensor(whole[:1], mesh, [Shard(0)]),  # Nothing on rank 1.
        distribute_tensor(whole, mesh, [Replicate()]),
        DTensor.from_local(whole * (3 if RANK else -2), mesh, [Partial()]),
        whole,
    ]
    expected = [whole, whole[:1], whole, whole, whole]
    clipped, norm = gradbridge.clip_by_global_norm(grads, 1.0)
    torch.testing.assert_close(norm, torch.cat(expected).norm())
    torch.testing.assert_close(gradbridge.densify(clipped), [each / norm for each in expected])
    assert clipped[0].placements == grads[0].placements and gradbridge.all_finite(grads)
    if RANK == 1:
        grads[0].to_local()[0, 0] = math.inf
    assert not gradbridge.all_finite(grads) and gradbridge.global_norm(grads) == math.inf


def findings_of_example(source):
    """The process group is open already, and stays so."""
    namespace = {}
    exec("\n".join(line for line in source.splitlines() if "_process_group" not in line), namespace)
    return [finding.kind for finding in namespace["report"].findings]


distributed.init_process_group("gloo")
RANK = distributed.get_rank()
EXPECTED = gradbridge.value_and_grad(lambda model: (model(batch(0)) + model(batch(1))) / 2, Net())[1]
for make in (ddp, fsdp):
    check_engine(make())
    check_absent_rank(make())
assert_true_gradients(ddp(sparse=True))
check_tensor_parallel()
check_tools_across_shards()
assert list(map(findings_of_example, EXAMPLES["rank_mismatch"])) == [["rank_mismatch"], []]
distributed.barrier()
distributed.destroy_process_group()
print("passed")
