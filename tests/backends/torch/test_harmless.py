"""A watch and a diagnosis leave the user's numbers, warnings, errors and state as a plain run has them."""

import copy
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradbridge
from tests.backends.torch.test_watch import batch, mlp, train
from tests.support import python

pytestmark = pytest.mark.filterwarnings("error::gradbridge.GradbridgeWarning")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")


def plain_and_watched(program):
    torch.manual_seed(0)
    plain = program()
    torch.manual_seed(0)
    with gradbridge.watch() as watcher:
        watched = program()
        model = mlp()
        train(model, lambda _: model(batch()).sum(), 2)
    assert watcher.ok, watcher.reports
    return plain, watched


@pytest.mark.parametrize("call", [lambda m, *a, **k: m(*a, **k), lambda m, *a, **k: m.forward(*a, **k)])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_fast_path_of_attention_stays(call):
    def program():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
        with torch.no_grad():
            return call(encoder, torch.randn(1, 6, 4), src_key_padding_mask=torch.arange(6)[None] > 3)

    assert torch.equal(*plain_and_watched(program))


def test_warnings_keep_their_lines_and_are_shown_once_for_each():
    def program():
        model, x = nn.Linear(4, 1), batch()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for _ in range(2):
                F.mse_loss(model(x), x[:, 0])
                F.mse_loss(model(x), x[:, 1])
                nn.MSELoss()(model(x), x[:, 1])
                nn.Softmax()(x)
                F.log_softmax(x)
                torch.tensor(x)
                x[:1, :1].var()
                assert model(x).grad is None
        return [(each.filename, each.lineno, str(each.message)) for each in caught]

    plain, watched = plain_and_watched(program)
    assert len(plain) >= 8 and watched == plain


@pytest.mark.parametrize(
    "fail",
    [
        lambda: mlp()(torch.ones(3)),
        lambda: F.cross_entropy(batch(), torch.full((8,), 9)),
        lambda: batch() @ batch(),
        lambda: mlp(2)(batch()).backward(),
    ],
)
def test_tracebacks_gain_no_frames(fail):
    def frames(around):
        with pytest.raises((RuntimeError, IndexError)) as caught, around:
            fail()
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]

    assert frames(gradbridge.watch()) == frames(nullcontext())
    with gradbridge.watch():
        caught_inside = frames(nullcontext())
    assert not [file for file, _ in caught_inside if "gradbridge" in Path(file).parent.name]


def exported(strict):
    model = mlp()
    train(model, lambda _: model(batch()).sum(), 2)
    return torch.export.export(model, (batch(),), strict=strict).module()(batch())


def compiled_functional_gradient():
    step = torch.compile(torch.func.grad(lambda x: x.tanh().sum()), fullgraph=True, backend="aot_eager")
    return step(batch())


def compiled_whole_graph():
    model = mlp()
    forward = torch.compile(model, fullgraph=True, backend="aot_eager")
    return train(model, lambda _: forward(batch()).sum())[0].weight


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "program",
    [
        lambda: exported(strict=True),
        lambda: exported(strict=False),
        compiled_functional_gradient,
        compiled_whole_graph,
        pytest.param(
            lambda: torch.jit.script(nn.TransformerEncoderLayer(4, 2, 8))(batch()), marks=needs_torchscript
        ),
        pytest.param(lambda: torch.jit.trace(mlp(), batch())(batch()), marks=needs_torchscript),
        lambda: torch.fx.symbolic_trace(mlp())(batch()),
        lambda: torch.cond(batch().sum() > 0, torch.sin, torch.cos, (batch(),)),
    ],
    ids=["strict export", "export", "compiled grad", "whole graph", "script", "trace", "fx", "cond"],
)
def test_compilers_work_under_a_watch(program):
    def fresh():
        torch.compiler.reset()
        return program()

    assert torch.equal(*plain_and_watched(fresh))


PEAK = """
import resource, sys, torch, contextlib, gradbridge
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
table = torch.nn.Embedding.from_pretrained(torch.ones(100_000, 1000, dtype=torch.bfloat16), freeze=False)
table(torch.arange(4)).square().sum().backward()
table.zero_grad()
plain = peak()
with gradbridge.watch() as watcher:
    table(torch.arange(4)).square().sum().backward()
assert watcher.ok
print(peak() - plain)
"""


def test_narrow_gradients_are_not_widened_whole():
    done = python("-c", PEAK)
    assert int(done.stdout) < 80_000, done.stderr  # In kB. The weights and their gradient take 400,000.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(3_000_000,), (2, 1_500_000), (1500, 2000)])
def test_the_norm_of_a_large_narrow_gradient(dtype, shape):
    weight, factor = torch.ones(shape, dtype=dtype, requires_grad=True), (torch.rand(shape) * 900).to(dtype)
    report = gradbridge.diagnose(lambda w: (w.float() * factor).sum(), weight)
    assert report.parameters[0].gradient.norm == pytest.approx(float(factor.double().norm()), rel=1e-4)


def test_an_evaluation_before_training_is_not_traced_whole():
    model = mlp()
    with gradbridge.watch() as watcher:
        with torch.no_grad():
            for _ in range(100):
                model(batch())
            assert not torch._C._is_torch_function_mode_enabled()
        loss = model(batch()).sum()
        assert torch._C._is_torch_function_mode_enabled()
        loss.backward()
    assert watcher.ok


class Training:
    """All that a step may write to."""

    def __init__(self, **options):
        self.model, self.teacher = mlp(), mlp()
        self.model.cache, self.queue = torch.zeros(8, 1), [torch.zeros(4, 1)]
        self.optimizer = torch.optim.Adam(self.model.parameters(), **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        self.x = batch()

    def step(self, _=None):
        self.optimizer.zero_grad()
        self.scaler.scale(self.model(self.x).square().mean()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        result = self.model(self.x)
        self.model.cache += result.detach()
        self.queue[0][1:3] = result[:2].detach()
        self.teacher[0].weight.data.mul_(0.9).add_(self.model[0].weight.data, alpha=0.1)
        with torch.no_grad():
            torch._foreach_lerp_([self.teacher[2].bias], [self.model[2].bias], 0.5)
        return result.square().mean()

    def state(self):
        holders = (self.model, self.teacher, self.optimizer)
        optimizer = self.optimizer.state_dict()
        tensors = [self.model.cache, *self.queue, *(h.state_dict() for h in holders[:2]), optimizer["state"]]
        return (
            copy.deepcopy(tensors),
            optimizer["param_groups"],
            self.scaler.state_dict(),
            self.scheduler.state_dict(),
        )


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_diagnose_undoes_a_whole_training_step(options, earlier_steps):
    def trained(diagnosed):
        torch.manual_seed(0)
        training = Training(**options)
        for _ in range(earlier_steps):
            training.step()
        if diagnosed:
            assert gradbridge.diagnose(training.step, training.model, optimizer=training.optimizer).ok
        training.step()
        return training.state()

    (tensors, *settings), (expected_tensors, *expected) = trained(True), trained(False)
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
    assert settings == expected


def test_a_cache_that_the_loss_fills_keeps_its_values():
    cache = {}

    def loss(model):
        if not cache:
            cache["mask"] = torch.empty(8, 1).fill_(2).add_(1)
        return (model(batch()) * cache["mask"]).sum()

    assert gradbridge.diagnose(loss, mlp()).ok
    assert (cache["mask"] == 3).all()


def test_training_inside_a_device_block_leaves_the_block_its_end():
    with gradbridge.watch() as watcher:
        with torch.device("cpu"):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        model(torch.ones(2)).sum().backward()
    assert watcher.ok and not torch.overrides.has_torch_function([torch.ones(1)])


def test_diagnose_leaves_a_frozen_base_offloaded():
    accelerate = pytest.importorskip("accelerate")
    base = accelerate.cpu_offload(mlp(4).requires_grad_(False), torch.device("cpu"))
    model, x = nn.Sequential(nn.Linear(4, 4), base, nn.Linear(4, 1)), batch()
    before = model(x)
    report = gradbridge.diagnose(lambda model: model(x).square().mean(), model)
    assert report.ok and report["0.weight"].status == "ok" and report["1.0.weight"].status == "frozen"
    assert base[0].weight.is_meta and torch.equal(model(x), before)
