"""Hand-written rules in PyTorch: how they are found and isolated. tests/core judges their arithmetic."""

import copy
import subprocess
import sys
import typing
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge
from tests.across.planted_rules import SEEDS, check_planted_errors, check_rounding_kernel, passes, wrong
from tests.backends.torch.blocks import BLOCKS


def function(forward, backward):
    """A Function of one tensor from `forward(x)` and `backward(x, upstream)`."""

    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, upstream):
            return backward(*context.saved_tensors, upstream)

    return Rule.apply


def verified(apply, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 6).to(dtype), torch.randn(8, 4).to(dtype)
    return gradbridge.diagnose(lambda m: apply(m(x)).square().mean(), model, **{"verify": True, **options})


WRONG_SINE = function(torch.sin, lambda x, g: -g * x.cos())


def test_a_wrong_rule_names_its_line_its_input_and_where_it_is_applied():
    (finding,) = wrong(verified(WRONG_SINE))
    assert finding.location.text == "def backward(context, upstream):"
    assert "'x' has the wrong sign" in finding.detail
    assert "gradbridge.diagnose" in finding.related[0].location.text


def test_without_the_flag_a_rule_runs_once_and_is_counted():
    calls = []
    report = verified(function(lambda x: calls.append(1) or x.sin(), lambda x, g: g), verify=False)
    assert report.ok
    assert calls == [1]
    assert "1 hand-written gradient rule went unverified (Rule)" in str(report.caveats)


def test_a_rule_that_the_loss_does_not_pass_through_is_left_alone():
    report = verified(lambda h: (WRONG_SINE(h), h)[1])
    assert report.ok
    assert not report.caveats


def test_allow_makes_it_a_note():
    assert verified(WRONG_SINE, allow="wrong_gradient").ok


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_rule_inside_a_checkpoint(reentrant):
    assert wrong(verified(lambda h: checkpoint(WRONG_SINE, h, use_reentrant=reentrant)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    assert passes(verified(function(torch.sin, lambda x, g: g * x.cos()), dtype))
    assert wrong(verified(function(torch.sin, lambda x, g: 1.05 * g * x.cos()), dtype))


def test_half_precision_that_cannot_be_widened():
    matrix = torch.randn(6, 6, dtype=torch.bfloat16)
    report = verified(function(lambda x: x @ matrix, lambda x, g: g @ matrix.T), torch.bfloat16)
    assert report.ok
    assert "could not be verified: it works in half precision" in str(report.caveats)


@pytest.mark.parametrize("conjugates", [True, False])
def test_complex_values(conjugates):
    square = function(lambda z: z * z, lambda z, g: 2 * g * (z.conj() if conjugates else z))
    report = verified(lambda h: square(torch.complex(h, h.cos())).abs())
    assert passes(report) if conjugates else wrong(report)


def test_an_input_left_out_is_one_finding():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(x, scale, offset):
            return x * scale + offset

        @staticmethod
        def setup_context(context, inputs, output):
            context.save_for_backward(inputs[1])

        @staticmethod
        def backward(context, upstream):
            return upstream * context.saved_tensors[0], None, None

    params = {"x": nn.Parameter(torch.randn(5)), "scale": nn.Parameter(torch.randn(5))}
    data = torch.randn(5)
    report = gradbridge.diagnose(lambda p: Scaled.apply(p["x"], p["scale"], data).sum(), params, verify=True)
    (finding,) = report.findings
    assert "'scale' is left out" in finding.detail
    assert "offset" not in finding.detail
    assert finding.parameters == ("scale",)


def test_a_rule_that_works_in_place():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_dirty(x)
            return x.mul_(2)

        @staticmethod
        def backward(context, upstream):
            return upstream.mul_(2)

    assert passes(verified(lambda h: Doubled.apply(h + 0)))


def test_rules_of_torch_library():
    @torch.library.custom_op("gradbridge_tests::cube", mutates_args=())
    def cube(base: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(base.numpy(force=True) ** 3)

    @torch.library.custom_op("gradbridge_tests::product", mutates_args=())
    def product(factors: typing.Sequence[torch.Tensor]) -> torch.Tensor:
        return factors[0] * factors[1]

    def cube_backward(context, upstream):
        return upstream * context.saved_tensors[0] ** 2

    cube.register_autograd(
        cube_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    product.register_autograd(
        lambda ctx, g: [g * t for t in ctx.saved_tensors[::-1]],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
    )
    (finding,) = verified(cube).findings
    assert finding.location.function == "cube_backward"
    assert "'base' is 0.333 times" in finding.detail
    assert passes(verified(lambda h: product([h, h.sin()])))


def test_a_random_forward_could_not_be_verified():
    report = verified(function(lambda x: x + torch.rand_like(x), lambda x, g: g))
    assert report.ok
    assert "could not be verified: its forward function is random" in str(report.caveats)


def test_a_running_scale_in_an_argument_could_not_be_verified():
    class Normalised(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.scale = float(scale.lerp_(x.abs().max(), 0.5))
            return x / scale

        @staticmethod
        def backward(context, upstream):
            return upstream / context.scale, None

    report = verified(lambda h: Normalised.apply(h, torch.ones(())))
    assert report.ok
    assert "keeps state" in str(report.caveats)


def test_a_handwritten_checkpoint_leaves_the_layer_as_it_was():
    layer = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6))

    def backward(x, upstream):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            layer(x).backward(upstream)
        return x.grad

    states = []
    for verify in (False, True):
        torch.manual_seed(0)
        layer[1].reset_running_stats()
        layer.zero_grad()
        report = verified(function(layer, backward), verify=verify)
        states.append((copy.deepcopy(layer.state_dict()), layer[0].weight.grad, torch.get_rng_state()))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert "backward pass of its own" in str(report.caveats)


def test_a_rule_that_differentiates_its_own_copy():
    def backward(x, upstream):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            x.sin().backward(upstream)
        return x.grad

    assert passes(verified(function(torch.sin, backward)))


@pytest.mark.parametrize("backward", [lambda x, g: (g, g), lambda x, g: g[0, :2], lambda x, g: g @ x])
def test_the_hint_for_a_broken_rule_is_to_mend_it(backward):
    (finding,) = verified(function(torch.sin, backward), verify=False).findings
    assert finding.kind == "backward_failed"
    assert "wrap" not in finding.hint
    assert "one gradient for each" in finding.hint


@pytest.mark.parametrize("seed", SEEDS)
def test_planted_errors_are_found_and_the_originals_pass(seed):
    check_planted_errors(BLOCKS, seed)


def tf32_dot(is_on):
    def rounded(tensor):
        return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    def dot(a, b, transposed):
        if a.dtype != torch.float32:
            raise TypeError("This kernel takes float32.")
        a, b = (each.T if index == transposed else each for index, each in enumerate((a, b)))
        return rounded(a) @ rounded(b) if is_on() else a @ b

    return dot


def precisions():
    backends = torch.backends
    kernels = (
        backends.cuda.matmul,
        getattr(backends.cudnn, "conv", None),
        getattr(backends.mkldnn, "matmul", None),
    )
    return [getattr(kernel, "fp32_precision", None) for kernel in kernels]


def test_a_kernel_that_rounds_its_operands():
    check_rounding_kernel(BLOCKS, tf32_dot(lambda: True))


@pytest.mark.parametrize(
    "switches", [torch.backends.cuda.matmul, torch.backends.cudnn], ids=["matmul", "cudnn"]
)
def test_tf32_is_off_while_verifying(switches, request):
    request.addfinalizer(partial(setattr, switches, "allow_tf32", switches.allow_tf32))
    switches.allow_tf32 = True
    before = precisions()
    assert passes(check_rounding_kernel(BLOCKS, tf32_dot(lambda: switches.allow_tf32)))
    assert switches.allow_tf32 and precisions() == before


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs the newer switches")
def test_the_newer_switches_are_off_too_and_still_follow_their_parent():
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        assert passes(check_rounding_kernel(BLOCKS, tf32_dot(lambda: matmul.fp32_precision == "tf32")))
        assert matmul.fp32_precision == "tf32"
    assert matmul.fp32_precision == "none"


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs the newer switches")
def test_each_switch_answers_to_the_global_one_as_it_did_before():
    """In a new process, since nothing can put cuDNN's switches back into their first state."""
    code = f"import {__name__} as tests; tests.check_switches_are_restored()"
    subprocess.run([sys.executable, "-c", code], check=True)


def check_switches_are_restored():
    backends, cudnn = torch.backends, torch.backends.cudnn

    def answers():
        found = [precisions()]
        for precision in ("none", "ieee", "tf32"):
            with backends.flags(fp32_precision=precision):
                found.append(precisions())
        return found

    def is_on():
        return cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32 or "tf32" in precisions()

    for switch, name, value in [
        (backends, "fp32_precision", "none"),
        (backends, "fp32_precision", "tf32"),
        (cudnn, "fp32_precision", "tf32"),
        (backends.cuda.matmul, "allow_tf32", True),
        (cudnn.conv, "fp32_precision", "tf32"),
        (cudnn, "allow_tf32", True),
    ]:
        setattr(switch, name, value)
        before = answers()
        assert passes(check_rounding_kernel(BLOCKS, tf32_dot(is_on)))
        assert answers() == before
