"""The figures of the PyTorch backend."""

import importlib.util
import warnings

import torch
from torch import nn

import gradbridge
from tests.benchmarks.measuring import Figure, peak_mib, seconds_of, time_ratio, watched_ratio

STEP = "plain forward and backward"
ROWS, WIDTH = 50_000, 128
FAULTS = {"a cut": torch.detach, "a NaN": torch.sqrt, "a zero": lambda h: (h - 99).relu() + 1}


def gpt2(fault=None):
    import transformers  # Slow, and most of the memory measurements do without it.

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


def prepared(work, build, *arguments):
    """For `peak_mib`. A first call on a tiny model loads the code that the work needs."""
    globals()[work](*tiny_mlp())()
    return globals()[work](*globals()[build](*arguments))


def peak(*arguments):
    return peak_mib(__name__, "prepared", *arguments)


def training(model, loss):
    step, optimizer = plain(model, loss), torch.optim.SGD(model.parameters(), lr=0.0)
    return lambda: (step(), optimizer.step())


def dense_forms():
    """Each form, with the fastest native call that gives the same result."""
    torch.manual_seed(0)
    rows = torch.randint(ROWS, (8192,))
    values = torch.randn(len(rows), WIDTH)
    coo = torch.sparse_coo_tensor(rows[None], values, (ROWS, WIDTH), check_invariants=False)
    yield "COO", coo, [coo.to_dense, lambda: torch.zeros(ROWS, WIDTH).index_add_(0, rows, values)]
    dense = coo.to_dense()
    for name, compressed in [
        ("CSR", dense.to_sparse_csr()),
        ("CSC", dense.to_sparse_csc()),
        ("BSR", dense.to_sparse_bsr((4, 32))),
    ]:
        yield name, compressed, [compressed.to_dense]
    parts = [torch.randn(100 - index % 40, WIDTH) for index in range(ROWS // 100)]
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor(parts, layout=layout)
        yield (
            f"nested {str(layout).removeprefix('torch.')}",
            nested,
            [lambda nested=nested: nested.to_padded_tensor(0.0)],
        )


def figures():
    warnings.simplefilter("ignore")
    step, memory = plain(*gpt2()), peak("diagnosis", "gpt2")
    yield Figure("diagnose, healthy", STEP, time_ratio(diagnosis(*gpt2()), step, 20), 1.25, memory)
    yield Figure("diagnose, peak memory", STEP, memory / peak("plain", "gpt2"), 1.2, memory)
    for (name, fault), target in zip(FAULTS.items(), (1.6, 3, 3), strict=True):
        ratio = time_ratio(diagnosis(*gpt2(fault)), step, 15)
        yield Figure(f"diagnose, with {name}", STEP, ratio, target)
    yield Figure("diagnose, tiny MLP", STEP, time_ratio(diagnosis(*tiny_mlp()), plain(*tiny_mlp()), 5), 2.5)
    model, loss = gpt2()
    yield Figure(
        "value_and_grad", STEP, time_ratio(lambda: gradbridge.value_and_grad(loss, model), step, 15), 1.1
    )
    train = training(model, loss)
    yield Figure("watch, after its traced steps", "training step", watched_ratio(train), 1.03)
    for name, form, natives in dense_forms():
        fastest = min(natives, key=lambda native: min(seconds_of(native) for _ in range(5)))
        ratio = time_ratio(lambda form=form: gradbridge.densify(form), fastest, 5)
        yield Figure(f"densify, {name}", "fastest native call", ratio, 1.1)
    # Last, because torchlens leaves wrappers on PyTorch's functions.
    for tool in [detect_anomaly, *[torchlens] * bool(importlib.util.find_spec("torchlens"))]:
        for name, build in [("GPT-2", gpt2), ("tiny MLP", tiny_mlp)]:
            ratio = time_ratio(tool(*build()), plain(*build()), 1, at_least=3)
            yield Figure(
                f"{tool.__name__}, {name}",
                STEP,
                ratio,
                None,
                peak(tool.__name__, "gpt2") if build is gpt2 else None,
            )
