"""The figures of the PyTorch backend."""

import warnings

import torch
import transformers
from torch import nn

import gradbridge
from tests.benchmarks import measuring
from tests.benchmarks.measuring import cost_of, peak_ratio, time_ratio

ROWS, WIDTH = 50_000, 128


def gpt2(fault=None):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=4, n_embd=128, n_head=4, n_positions=64, vocab_size=1000, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(1000, (4, 64))
    if fault:
        model.transformer.h[2].mlp.act.register_forward_hook(lambda module, inputs, output: fault(output))
    return model, lambda model: model(tokens, labels=tokens).loss


def tiny_mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    x, y = torch.randn(32, 32), torch.randint(10, (32,))
    return model, lambda model: nn.functional.cross_entropy(model(x), y)


def plain(model, loss):
    def step():
        model.zero_grad()
        loss(model).backward()

    return step


def diagnosis(model, loss):
    return lambda: gradbridge.diagnose(loss, model)


def detect_anomaly(model, loss):
    def step():
        with warnings.catch_warnings(), torch.autograd.set_detect_anomaly(True):
            plain(model, loss)()

    return step


def torchlens(model, loss):
    """Its trace and its logged backward pass, without an audit."""
    import torchlens

    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, scale):
            return loss(self.model) * scale

    whole = Whole()

    def step():
        model.zero_grad()
        trace = torchlens.trace(
            whole, torch.ones(()), capture=torchlens.options.CaptureOptions(save_grads=True)
        )
        trace.log_backward(trace[trace.output_layers[0]].out)
        trace.cleanup()

    return step


def cost(name):
    """A first call on a tiny model loads the code that the work needs."""
    globals()[name](*tiny_mlp())()
    return cost_of(globals()[name](*gpt2()))


def trainer():
    model, loss = gpt2()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    return step


def densify_ratio():
    """The gradient of an embedding, against the faster of two native calls."""
    rows = torch.randint(ROWS, (8192,))
    values = torch.randn(len(rows), WIDTH)
    coo = torch.sparse_coo_tensor(rows[None], values, (ROWS, WIDTH), check_invariants=False)
    natives = [coo.to_dense, lambda: torch.zeros(ROWS, WIDTH).index_add_(0, rows, values)]
    return max(time_ratio(lambda: gradbridge.densify(coo), native) for native in natives)


def figures():
    warnings.simplefilter("ignore")
    model, loss = gpt2()
    step = plain(*gpt2())
    return {
        measuring.HEALTHY: time_ratio(diagnosis(model, loss), step),
        measuring.WITH_NAN: time_ratio(diagnosis(*gpt2(torch.sqrt)), step, 9),
        measuring.PEAK: peak_ratio(__name__, "diagnosis", "plain"),
        "`diagnose`, a tiny MLP": time_ratio(diagnosis(*tiny_mlp()), plain(*tiny_mlp()), 200),
        measuring.VALUE_AND_GRAD: time_ratio(lambda: gradbridge.value_and_grad(loss, model), step),
        measuring.DENSIFY: densify_ratio(),
        measuring.NAN_CHECK: time_ratio(detect_anomaly(model, loss), step, 9),
        # Last, because it leaves wrappers on PyTorch's functions.
        "peer: torchlens": time_ratio(torchlens(model, loss), step, 3),
    }
