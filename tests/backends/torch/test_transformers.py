"""Real architectures, built from configurations with random weights."""

import pytest
import torch
import transformers as hf

import gradbridge
from tests.support import blamed

TOKENS = torch.arange(24).reshape(2, 12) % 17 + 3
TEXT = {"input_ids": TOKENS, "attention_mask": (TOKENS != 19).long(), "labels": TOKENS}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def gpt2():
    config = hf.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=30, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config), TEXT


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=30, **SIZES)), TEXT


def t5():
    config = hf.T5Config(
        vocab_size=30, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config), TEXT


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **SIZES))
    return model, {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}


def resnet():
    model = hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    )
    return model, {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


@pytest.fixture(params=[gpt2, bert, t5, vit, resnet])
def built(request):
    torch.manual_seed(0)
    return request.param()


def loss(model, batch):
    return model(**batch).loss


def unreached_by_backward(model, value):
    value.backward()
    return {name for name, parameter in model.named_parameters() if parameter.grad is None}


def state_of(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    tensors = [*model.parameters(), *model.buffers(), *gradients, torch.get_rng_state()]
    return [tensor.detach().numpy().tobytes() for tensor in tensors]


def test_healthy_and_unchanged(built):
    model, batch = built
    assert not unreached_by_backward(model, loss(model, batch))
    before = state_of(model)
    report = gradbridge.diagnose(loss, model, batch)
    assert not report.findings, report
    assert state_of(model) == before
    assert list(report) == [name for name, _ in model.named_parameters()]


def test_planted_detach(built):
    model, batch = built
    suffixes = ("mlp.c_fc", "intermediate.dense", "DenseReluDense.wi", "mlp.fc1", "embedder.convolution")
    path, layer = next((name, module) for name, module in model.named_modules() if name.endswith(suffixes))

    def forward(x):
        return type(layer).forward(layer, x).detach()

    layer.forward = forward
    (finding,) = gradbridge.diagnose(loss, model, batch).findings
    assert (finding.kind, finding.location.module) == ("stop_gradient", path)
    assert blamed(finding) == "return type(layer).forward(layer, x).detach()"
    assert set(finding.parameters) == unreached_by_backward(model, loss(model, batch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, batch = gpt2()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report = gradbridge.diagnose(loss, model, batch)
    assert not report.findings, report
    loss(model, batch).backward()
    for name, parameter in model.named_parameters():
        assert report[name].gradient.norm == pytest.approx(float(parameter.grad.norm()), rel=1e-4)


def test_unused_pooler_is_placed_inside_the_library():
    model = hf.BertModel(hf.BertConfig(vocab_size=30, **SIZES))

    def hidden(model):
        return model(TOKENS).last_hidden_state.exp().mean()

    (finding,) = gradbridge.diagnose(hidden, model).findings
    assert set(finding.parameters) == unreached_by_backward(model, hidden(model))
    assert blamed(finding).startswith("return model(TOKENS)")
    assert finding.location.library.file.endswith("modeling_bert.py")
    assert (finding.kind, finding.location.module) == ("discarded", "pooler.activation")
