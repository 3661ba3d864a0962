"""One block between two layers: its verdict, its line, and agreement with autograd itself."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradbridge
from gradbridge.plugin import Health
from gradbridge_torch.measuring import health_of
from gradbridge_torch.tracing import rules
from tests.support import blamed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.round(x.detach().numpy() * 4))

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Forgetful(RoundThrough):
    @staticmethod
    def backward(ctx, gradient):
        return None


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


class Closure(torch.autograd.Function):
    @staticmethod
    def forward(ctx, box):
        return box["value"] * 2

    @staticmethod
    def backward(ctx, gradient):
        return None


class Recompute(torch.autograd.Function):
    """A checkpoint as other libraries write it."""

    @staticmethod
    def forward(ctx, run, x):
        ctx.run = run
        ctx.save_for_backward(x)
        return run(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.run(x).backward(gradient)
        return None, x.grad


def filled_by_rows(h):
    buffer = torch.zeros(6, 4)
    for index, row in enumerate(h):
        buffer[index] = row
    return buffer


def written_through_view(h):
    buffer = torch.zeros(2, 6, 4)
    earlier = buffer[1]
    buffer.view(12, 4)[6:].copy_(h)
    return earlier


def written_through_data(h):
    buffer = torch.zeros(6, 4)
    buffer.data.copy_(h)  # culprit
    return buffer


def assigned_to_data(h):
    holder = nn.Parameter(torch.zeros(6, 4))
    holder.data = h  # culprit
    return holder


def copied_without_grad(h):
    holder = nn.Parameter(torch.zeros(6, 4))
    with torch.no_grad():
        holder.copy_(h)  # culprit
    return holder


def loaded_as_state(h):
    layer = nn.Linear(4, 6, bias=False)
    layer.load_state_dict({"weight": h})  # culprit
    return layer.weight * 1


def detached_in_place(h):
    h = h * 2
    h.detach_()  # culprit
    return h


def under_inference_mode(h):
    with torch.inference_mode():
        h = h.tanh()  # culprit
    return h.clone()


def viewed_without_grad(h):
    with torch.set_grad_enabled(False):
        h = h.view(6, 4)  # culprit
    return h * 1


def cut_inside_checkpoint(h):
    def inner(h):
        return h.tanh().detach() * torch.ones(4, requires_grad=True)  # culprit

    return checkpoint(inner, h, use_reentrant=True)


def no_grad_inside_checkpoint(h):
    def inner(h):
        with torch.no_grad():
            h = h.tanh()  # culprit
        return h * 2

    return checkpoint(inner, h, use_reentrant=False)


def cut_inside_vmap(h):
    def row(r):
        return r.detach().sin()  # culprit

    return torch.vmap(row)(h)


def branched_on(h):
    return torch.ones(6, 4) * (2 if h.sum() > -100 else 3)  # culprit


def slope(h, create_graph):
    x = torch.ones(6, 4, requires_grad=True)
    return torch.autograd.grad((x * h).sin().sum(), x, create_graph=create_graph)[0]  # culprit


def in_autocast(h):
    with torch.autocast("cpu", torch.bfloat16):
        return (h @ torch.eye(4)).float()


def clamped_through_data(h):
    h = h * 1
    h.data.clamp_(-0.5, 0.5)
    return h


ONES = torch.ones(6, 4)
HEALTHY = {
    "rows": filled_by_rows,
    "view": written_through_view,
    "clamped_data": clamped_through_data,
    "autocast": in_autocast,
    "function": lambda h: RoundThrough.apply(h),
    "recompute": lambda h: Recompute.apply(lambda x: x * h.detach().exp(), h),
    "nested_checkpoints": lambda h: checkpoint(
        lambda x: checkpoint(torch.sin, x, use_reentrant=True), h, use_reentrant=True
    ),
    "gumbel": lambda h: F.gumbel_softmax(h, hard=True),
    "rsample": lambda h: distributions.Normal(h, 1.0).rsample(),
    "beta": lambda h: distributions.Beta(h.exp(), ONES).rsample(),
    "log_prob": lambda h: distributions.Categorical(logits=h).log_prob(torch.zeros(6).long())[:, None] * ONES,
    "sort": lambda h: h.sort(1).values,
    "topk": lambda h: h.topk(4, 1)[0],
    "as_tensor": lambda h: torch.as_tensor(h, dtype=torch.float64).float(),
    "legacy_alias": lambda h: torch.Tensor(h),
    "vmap": lambda h: torch.vmap(lambda row: row.sin() * 2)(h),
    "func_grad": lambda h: torch.func.grad(lambda x: (x * h).sin().sum())(ONES),
    "jacrev": lambda h: torch.vmap(torch.func.jacrev(lambda x: x.sin().sum()))(h),
    "second_order": lambda h: slope(h, True),
    "complex": lambda h: torch.fft.fft(h).abs(),
    "sparse": lambda h: torch.sparse.mm(torch.eye(6).to_sparse(), h),
    "out_of_aten": lambda h: torch.ops.aten.sin.default(h),
    "foreach": lambda h: torch._foreach_mul([ONES, h], 2.0)[1],
    "scatter": lambda h: torch.zeros(6, 4).index_add_(0, torch.arange(6), h),
    "packed": lambda h: nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(h, [6, 6, 6, 6]))[
        0
    ],
    "cond": lambda h: torch.cond(ONES.sum() > 0, lambda x: x * h, lambda x: x + h, (ONES,)),
    "tiny": lambda h: h * 1e-30,
    "huge": lambda h: h + (h - h.detach()) * 1e25,
    "logged": lambda h: (f"{h.sum():.3f} {h}", h.sum().item(), h)[2],
}
BLOCKED = {
    "stop_gradient": [
        lambda h: h.data,
        lambda h: torch.tensor(h),
        lambda h: torch.tensor(h, requires_grad=True),
        lambda h: ONES.new_tensor(h),
        lambda h: h.clone().detach().requires_grad_(),
        lambda h: ONES * torch.tensor([h.sum(), h.mean()]).sum(),
        lambda h: copy.deepcopy(h.detach()),
        lambda h: Forgetful.apply(h),
        detached_in_place,
        cut_inside_checkpoint,
        cut_inside_vmap,
    ],
    "non_differentiable": [
        lambda h: (h * 9).long().float(),
        lambda h: h.type(torch.IntTensor) + ONES,
        lambda h: torch.where(h > 0, 1.0, 2.0),
        lambda h: F.one_hot(h.argmax(1), 4).float(),
        lambda h: h.argsort(1).float(),
        lambda h: h.topk(4, 1).indices.float(),
        lambda h: h.floor(),
        lambda h: (h * 9).round_(),
        lambda h: h.sign(),
        lambda h: h.sgn(),
        lambda h: h // 0.1,
        lambda h: torch.div(h, 0.1, rounding_mode="trunc"),
        lambda h: torch.bernoulli(h.sigmoid()),
        lambda h: torch.normal(h, 1.0),
        lambda h: torch.multinomial(h.softmax(1), 4).float(),
        lambda h: distributions.Normal(h, 1.0).sample(),
        lambda h: distributions.Bernoulli(logits=h).sample(),
        lambda h: ONES * torch.histc(h, 4),
        lambda h: torch.bucketize(h, torch.tensor([0.0])).float(),
        branched_on,
    ],
    "left_framework": [
        lambda h: ONES * h.sum().item(),
        lambda h: ONES * math.exp(h.mean()),
        lambda h: ONES * int(h.sum() * 50),
        lambda h: torch.from_numpy(h.detach().cpu().numpy() * 2),
        lambda h: torch.from_numpy(h.cpu().data.numpy()),
        lambda h: torch.from_numpy(np.tanh(h.detach().numpy())),
        lambda h: torch.as_tensor(np.array(h.detach())),
        lambda h: torch.from_numpy(h.numpy()),
        lambda h: ONES * torch.FloatTensor([h.sum()]),
        lambda h: ONES * torch.linspace(0, h.sum(), 4),
    ],
    "state_write": [
        lambda h: Variable(h, requires_grad=True),
        written_through_data,
        assigned_to_data,
        copied_without_grad,
        loaded_as_state,
    ],
    "not_recorded": [
        lambda h: Closure.apply({"value": h}),
        lambda h: slope(h, False),
        under_inference_mode,
        viewed_without_grad,
        no_grad_inside_checkpoint,
    ],
    "no_gradient_rule": [
        lambda h: ForwardOnly.apply(h),
        lambda h: ONES * h.unique().sum(),
        lambda h: torch.special.zeta(h.exp() + 1, ONES),
        lambda h: torch.nextafter(ONES, ONES) * torch.geqrf(h)[0],
    ],
}
SHAPE_ONLY = [
    lambda h: torch.ones_like(h),
    lambda h: h.new_ones(h.shape),
    lambda h: ONES.double().type_as(h),
    lambda h: ONES.to(h) * len(h),
    lambda h: ONES[0].expand_as(h),
    lambda h: torch.broadcast_tensors(ONES[0], h)[0],
    lambda h: (h * 1).fill_(1.0),
]


def through(block):
    torch.manual_seed(0)
    model = nn.ModuleDict({"body": nn.Linear(3, 4), "head": nn.Linear(4, 1)})
    x = torch.randn(6, 3)
    return (lambda model: model.head(block(model.body(x))).square().mean()), model


def real_norm(loss, model):
    """Zero also stands for no gradient, and for a pass that raises."""
    try:
        loss(model).backward()
    except RuntimeError:
        return 0.0
    gradient = model.body.weight.grad
    return 0.0 if gradient is None else float(gradient.double().norm())


def text_of(value):
    return " ".join(inspect.getsource(value).split())[:60] if callable(value) else value


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    loss, model = through(HEALTHY[name])
    report = gradbridge.diagnose(loss, model)
    assert report.ok, report
    assert report["body.weight"].gradient.norm == pytest.approx(real_norm(loss, model), rel=1e-4, abs=0)
    assert gradbridge.connectivity(loss, model)["total"]["body.weight"].status == "ok"


@pytest.mark.parametrize(
    ("cause", "block"), [(c, b) for c, blocks in BLOCKED.items() for b in blocks], ids=text_of
)
def test_blocked(cause, block):
    loss, model = through(block)
    report = gradbridge.diagnose(loss, model)
    verdict = report["body.weight"]
    assert (verdict.status, verdict.cause, report["head.bias"].status) == ("blocked", cause, "ok"), report
    assert blamed(verdict).endswith("# culprit") or blamed(verdict) == inspect.getsource(block).strip(), (
        report
    )
    assert real_norm(loss, model) == 0


@pytest.mark.parametrize("block", SHAPE_ONLY, ids=text_of)
def test_reading_only_a_shape_is_no_use(block):
    loss, model = through(block)
    assert gradbridge.diagnose(loss, model)["body.weight"].cause == "discarded"
    assert real_norm(loss, model) == 0


@pytest.mark.parametrize("name", sorted(rules.FLAT | rules.NO_RULE | rules.NO_RULE_FOR_FIRST))
def test_tables_agree_with_autograd(name):
    x = torch.tensor([0.3, 0.6]).add(name == "zeta").requires_grad_()
    takes_two = name in {"floor_divide", "heaviside"} | rules.NO_RULE_FOR_FIRST
    function = getattr(torch, name, None) or getattr(torch.special, name)
    y = function(x, torch.ones(2)) if takes_two else function(x)
    if takes_two or name in rules.NO_RULE:
        with pytest.raises(RuntimeError, match="not implemented"):
            y.sum().backward()
    else:
        assert not torch.autograd.grad(y.sum(), x)[0].any()


def test_the_health_of_a_view_is_that_of_its_own_values():
    row = torch.tensor([math.nan, 0.0, 0.0, 1.0, math.inf, math.nan])
    views = [row, row[1:3], row[1:4], row[1:5], -row[1:5], row[1:], row[1::2], row[2].expand(2, 3), row[:0]]
    for view in [*views, row.cfloat(), row[1:4].long(), row[1:3].bool(), row.half(), row[0]]:
        assert health_of(view) == Health.of(view.numpy()), view


def dead_relu_in_checkpoint(h):
    def inner(h):
        return (h - 100).relu()  # culprit

    return checkpoint(inner, h, use_reentrant=True) + 1


def dead_relu_in_place(h):
    h = h - 100
    h[:, :].relu_()  # culprit
    return h + 1


def nan_from_data(h):
    logs = torch.zeros(6, 4).log()  # culprit
    return h * logs


def nan_written_into_buffer(h):
    buffer = torch.empty(6, 4)
    root = (h - 100).sqrt()  # culprit
    buffer[:] = root
    return buffer


NUMERIC = {
    "zeroed": [
        lambda h: (h + 100).clamp(-1, 1),
        lambda h: (h + 1000).sigmoid(),
        lambda h: h * 0 + 1,
        lambda h: h - h + 1,
        lambda h: h[..., None].softmax(-1)[..., 0],
        lambda h: F.dropout(h, 1.0) + 1,
        lambda h: h.masked_fill(ONES.bool(), 1.0),
        lambda h: torch.maximum(h, ONES * 50),
        dead_relu_in_checkpoint,
        dead_relu_in_place,
    ],
    "forward": [
        lambda h: (h * 1000).exp(),
        lambda h: h / (h - h),
        lambda h: torch.acos(h + 5),
        lambda h: (h + 1e5).half().float(),
        lambda h: h * torch.full((6, 4), math.nan),
        nan_from_data,
        nan_written_into_buffer,
    ],
    "backward": [
        lambda h: (h - h.detach()).sqrt() + 1,
        lambda h: (h - h.detach()).abs().pow(0.3) + 1,
        lambda h: torch.acos(h - h.detach() + 1),
    ],
}


@pytest.mark.parametrize(
    ("cause", "block"), [(c, b) for c, blocks in NUMERIC.items() for b in blocks], ids=text_of
)
def test_origin(cause, block):
    loss, model = through(block)
    report = gradbridge.diagnose(loss, model)
    verdict = report["body.weight"]
    assert verdict.cause == cause, report
    assert blamed(verdict).endswith("# culprit") or blamed(verdict) == inspect.getsource(block).strip(), (
        report
    )
    norm = real_norm(loss, model)
    assert norm == 0 if cause == "zeroed" else not math.isfinite(norm)
