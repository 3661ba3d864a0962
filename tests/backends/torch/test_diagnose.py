"""What may be passed to diagnose, and what it leaves behind."""

import copy
import gc
import math
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge
from tests.support import blamed, problems, python

X = torch.linspace(-1, 1, 24).reshape(6, 4)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def plain(model):
    return model(X).square().mean()


def statuses(report):
    return {verdict.name: verdict.status for verdict in report.parameters}


def patched_names():
    owners = [
        nn.Module,
        nn.Parameter,
        torch.autograd,
        torch.autograd.Function,
        torch.inference_mode,
        torch.no_grad,
    ]
    owners.append(type(torch.autograd.Variable))
    return [dict(vars(owner)) for owner in owners], torch.overrides.has_torch_function([X])


def test_names_in_containers():
    model, scale = network(), torch.ones((), requires_grad=True)
    report = gradbridge.diagnose(lambda p: plain(p["net"]) * p["more"][0], {"net": model, "more": [scale, 3]})
    assert list(report) == [*(f"net.{name}" for name, _ in model.named_parameters()), "more.0"]
    assert list(gradbridge.diagnose(lambda: plain(model), model.named_parameters())) == list(
        model.state_dict()
    )
    assert list(gradbridge.diagnose(lambda: plain(model), model.parameters())) == ["0", "1", "2", "3"]


def test_tied_weights_have_one_name():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    report = gradbridge.diagnose(plain, model)
    assert report.ok and list(report) == [name for name, _ in model.named_parameters()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64], ids=str)
def test_dtypes(dtype):
    w = torch.full((3,), 2.0, dtype=dtype, requires_grad=True)
    verdict = gradbridge.diagnose(lambda p: (p["w"] * 3).abs().sum(), {"w": w})["w"]
    assert verdict.dtype == str(dtype).removeprefix("torch.")
    assert verdict.gradient.norm == pytest.approx(27**0.5)


def test_sparse_gradient_has_its_true_norm():
    table = nn.Embedding(1000, 1, sparse=True)
    report = gradbridge.diagnose(lambda table: table(torch.tensor([5, 5, 5, 7])).sum(), table)
    assert report["weight"].gradient == (pytest.approx(10**0.5), "sparse", True)


def test_no_grad_block_is_one_finding_with_its_with_line():
    def loss(model):
        with torch.no_grad():
            h = model[0](X)
            out = model[2](h)
        return out.mean()

    (finding,) = gradbridge.diagnose(loss, network()).findings
    assert (finding.kind, len(finding.parameters), blamed(finding)) == (
        "not_recorded",
        4,
        "with torch.no_grad():",
    )


def test_freezing_in_the_middle_of_the_forward_pass():
    def loss(model):
        model[0].requires_grad_(False)
        value = plain(model)
        model[0].requires_grad_(True)
        return value

    assert blamed(gradbridge.diagnose(loss, network())["0.bias"]) == "model[0].requires_grad_(False)"


def test_write_in_place_names_both_lines():
    def loss(model):
        h = model[0](X).sigmoid()
        h *= 2
        return model[2](h).mean()

    (finding,) = gradbridge.diagnose(loss, network()).findings
    assert finding.op == "sigmoid" and f"by mul on line {finding.location.line + 1}" in finding.detail


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, random.random),
        (np.random.seed, np.random.rand),
        (torch.manual_seed, lambda: torch.rand(())),
    ],
    ids=["python", "numpy", "torch"],
)
def test_random_branch_beside_a_failed_backward_pass(seed, draw):
    params = {name: torch.ones(3, requires_grad=True) for name in ("taken", "skipped", "broken")}
    seed(0)
    first, second = draw(), draw()

    def loss(params):
        branch = params["taken" if draw() == first else "skipped"]
        return (2 * branch).sum() + params["broken"].exp().add_(1).sum()

    seed(0)
    report = gradbridge.diagnose(loss, params)
    assert statuses(report) == {"taken": "ok", "skipped": "unused", "broken": "error"}
    assert (draw(), draw()) == (first, second)


def test_state_carried_over_from_a_finished_step():
    model = network()
    carried = model[:2](X)
    carried.sum().backward()
    report = gradbridge.diagnose(lambda model, h: model[2](h).mean(), model, carried)
    assert statuses(report) == {"0.weight": "error", "0.bias": "error", "2.weight": "ok", "2.bias": "ok"}
    assert "earlier step" in report.findings[0].detail and "model[2](h)" in blamed(report.findings[0])


def test_argument_with_a_history_keeps_it():
    model = network()
    features = model[:2](X)
    assert gradbridge.diagnose(lambda model, h: model[2](h).mean(), model, features).ok
    features.sum().backward()
    assert model[0].bias.grad.any()


def test_computed_loss():
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("fine", "cut", "rounded", "dead")})
    loss = (
        model.fine(X) + model.cut(X).detach() + model.rounded(X).round() + (model.dead(X) - 99).relu()
    ).sum()
    report = gradbridge.diagnose(loss, model)
    found = [report[f"{name}.bias"][3:6] for name in model]
    assert found == [
        ("ok", None, None),
        ("unknown", "unreached", None),
        ("blocked", "non_differentiable", "round"),
        ("zero", "zeroed", "relu"),
    ]
    assert any("pass a function" in caveat for caveat in report.caveats)
    assert model.fine.bias.grad is None
    loss.backward()
    assert model.fine.bias.grad.any()


def test_computed_loss_with_a_reentrant_checkpoint():
    model = network()
    loss = checkpoint(model[2], model[0](X), use_reentrant=True).sum()
    assert gradbridge.diagnose(loss, model).ok
    assert all(parameter.grad is None for parameter in model.parameters())


def test_computed_loss_after_backward():
    model = network()
    loss = plain(model)
    loss.backward()
    assert set(statuses(gradbridge.diagnose(loss, model)).values()) == {"error"}


def test_optimizers():
    model = network()
    first, second = (torch.optim.SGD(model[index].parameters(), lr=0.1) for index in (0, 2))
    (finding,) = gradbridge.diagnose(plain, model, optimizer=first).findings
    assert (finding.kind, finding.parameters) == ("not_in_optimizer", ("2.weight", "2.bias"))
    assert gradbridge.diagnose(plain, model, optimizer=[first, second]).ok


def test_compiled_module_gets_the_verdicts_and_names_of_the_plain_one():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x).detach())

    model = torch.compile(Net(*network()), backend="aot_eager")
    plain(model).backward()
    assert blamed(gradbridge.diagnose(plain, model)["0.bias"]) == "return self[2](self[0](x).detach())"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_torchscript_is_judged_by_its_gradients():
    model = nn.ModuleDict(
        {"net": torch.jit.script(nn.Sequential(network(), nn.BatchNorm1d(1), nn.Sigmoid()))}
    )
    model.spare = nn.Parameter(torch.ones(1))
    report = gradbridge.diagnose(lambda model: plain(model.net), model)
    assert (report["net.0.0.weight"].status, report["spare"].status) == ("ok", "unknown")
    assert not any(buffer.any() for name, buffer in model.named_buffers() if "var" not in name)


def test_use_that_no_trace_sees_is_not_called_unused():
    def loss(model):
        with ThreadPoolExecutor() as pool:
            return model[2](pool.submit(lambda: model[0](X).detach()).result()).sum()

    model = network()
    assert gradbridge.diagnose(loss, model)["0.weight"].status == "unknown"
    assert torch.equal(model[0].weight, network()[0].weight)


def test_penalty_read_from_the_state_dict_is_a_dead_term():
    report = gradbridge.diagnose(
        lambda m: plain(m) + sum(p.norm() for p in m.state_dict().values()), network()
    )
    assert [finding.kind for finding in problems(report)] == ["dead_term"]


def test_called_with_gradients_off():
    model = network()
    with torch.no_grad():
        report = gradbridge.diagnose(plain, model)
        assert not torch.is_grad_enabled()
    assert report.ok and "switched off" in report.caveats[0]


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 4, max_norm=0.1)
        self.norm = nn.BatchNorm1d(4)
        self.spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.clamped, self.swapped, self.unused = (nn.Parameter(torch.ones(4)) for _ in range(3))
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("total", torch.zeros(4))
        self.calls = 0

    def forward(self, x, generator):
        self.calls += 1
        self.clamped.data.clamp_(max=0.5)
        self.swapped.data = self.swapped.data * 2
        self.unused.requires_grad = False
        x += torch.randn(6, 4, generator=generator)
        h = self.spectral(nn.functional.dropout(self.norm(self.table(torch.arange(6)) + x)))
        self.average = 0.9 * self.average + h.mean(0)
        self.total += h.sum(0)
        self.last = h
        return (h * self.clamped * self.swapped).sum() * h.sum().item()


@pytest.mark.parametrize("interrupt", [False, True])
def test_nothing_changes(interrupt):
    model, critic, x, generator = Restless(), nn.BatchNorm1d(4), X.clone(), torch.Generator()
    model.clamped.grad = torch.full((4,), 7.0)
    fired = []
    model.clamped.register_post_accumulate_grad_hook(fired.append)

    def state():
        tensors = [*model.state_dict().values(), *critic.state_dict().values(), x, model.clamped.grad]
        tensors += [torch.get_rng_state(), generator.get_state()]
        flags = [(t.requires_grad, t.data_ptr()) for t in (*model.parameters(), *model.buffers())]
        return [tensor.numpy().tobytes() for tensor in tensors], flags, sorted(vars(model)), model.calls

    def loss(model, x):
        value = model(x, generator) + critic(x).exp().sum()
        if interrupt:
            raise KeyboardInterrupt
        return value

    before = state(), patched_names()
    if interrupt:
        with pytest.raises(KeyboardInterrupt):
            gradbridge.diagnose(loss, model, x)
    else:
        assert gradbridge.diagnose(loss, model, x)["clamped"].status == "ok"
    assert (state(), patched_names()) == before
    assert not fired and model.swapped.grad is None and critic.weight.grad is None


def test_an_attribute_that_takes_the_place_of_another_is_removed():
    model = network()
    model.old = 1

    def loss(model):
        model.new = vars(model).pop("old")
        model[1].register_buffer("late", X)
        return plain(model)

    before = list(vars(model))
    assert gradbridge.diagnose(loss, model).ok
    assert list(vars(model)) == before and not list(model.buffers())


@pytest.mark.parametrize("factor", [1.0, 0.0, math.nan])
def test_the_model_is_released_without_the_cycle_collector(factor):
    model = network()
    gradbridge.diagnose(plain, network())  # The first call imports modules, which leaves garbage.
    gc.disable()
    try:
        assert gradbridge.diagnose(lambda model: plain(model) * factor, model).ok == (factor == 1)
        held = [weakref.ref(model), weakref.ref(model[0].weight)]
        del model
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("numerator", [2.0, torch.tensor(2.0)])
def test_a_denominator_holds_no_summands_of_the_loss(numerator):
    def loss(model):
        return torch.div(numerator, plain(model) + model(X).round().mean())

    assert [finding.kind for finding in gradbridge.diagnose(loss, network()).findings] == ["partial_cut"]


def test_closure_that_trains():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plain(model).backward()
    before = copy.deepcopy([(p.data, p.grad) for p in model.parameters()])

    def closure():
        optimizer.zero_grad(set_to_none=False)
        value = plain(model)
        value.backward()
        return value

    assert gradbridge.diagnose(closure, model).ok
    torch.testing.assert_close([(p.data, p.grad) for p in model.parameters()], before, rtol=0, atol=0)


def test_another_thread_trains_undisturbed():
    other, expected = network(), network()
    plain(expected).backward()

    def loss(model):
        thread = threading.Thread(target=lambda: plain(other).backward())
        thread.start()
        thread.join()
        return plain(model)

    assert not gradbridge.diagnose(loss, network()).findings
    assert torch.equal(other[0].weight.grad, expected[0].weight.grad)


@pytest.mark.parametrize("computed", [False, True])
def test_long_chain_is_examined_and_freed_without_recursion(computed):
    def loss(w):
        for _ in range(100_000):
            w = w.neg()
        return w

    w = torch.ones((), requires_grad=True)
    assert gradbridge.diagnose(loss(w) if computed else loss, w).ok


def test_too_many_operations(monkeypatch):
    monkeypatch.setenv("GRADBRIDGE_MAX_OPERATIONS", "6")
    with pytest.raises(gradbridge.GraphTooLargeError):
        gradbridge.diagnose(plain, network())


def test_missing_private_name_is_a_caveat(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_is_checkpoint_valid")
    report = gradbridge.diagnose(plain, network())
    assert not problems(report) and "_is_checkpoint_valid" in report.caveats[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradbridge.diagnose(lambda m: m(X), network()), "must be a scalar"),
        (lambda: gradbridge.diagnose(lambda m: plain(m).item(), network()), "not a tensor"),
        (lambda: gradbridge.diagnose(lambda m: plain(m) * 1j, network()), "must be real"),
        (lambda: gradbridge.diagnose(plain, nn.ReLU()), "holds no parameters"),
        (lambda: gradbridge.diagnose(plain, nn.LazyLinear(2)), "Call the model once"),
        (lambda: gradbridge.diagnose(plain, nn.Linear(4, 1, device="meta")), "meta device"),
        (lambda: gradbridge.diagnose(plain, network(), feed={}), "feed="),
        (lambda: gradbridge.diagnose(plain, network(), optimizer="adam"), "optimizer is a str"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gradbridge.UsageError, match=message):
        call()


def test_loads_no_other_framework_and_not_the_compiler():
    program = (
        "import sys, gradbridge; gradbridge.densify([1.0]); assert 'torch' not in sys.modules\n"
        "import torch; assert gradbridge.diagnose(lambda p: p.sum(), torch.ones(2, requires_grad=True)).ok\n"
        "print(sorted({'jax', 'tensorflow', 'keras', 'pytensor', 'torch._dynamo'} & set(sys.modules)))"
    )
    done = python("-c", program)
    assert done.stdout == "[]\n", done.stderr
