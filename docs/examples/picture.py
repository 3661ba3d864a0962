"""Writes report.html, the page that the README shows."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

import gradbridge


def stack(*widths):
    pairs = pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.Sigmoid())))


def loss(model, x):
    features = model.trunk(x)
    scores = model.router(features)
    code = scores.argmax(-1)
    rebuilt = model.decoder(features + model.codes(code))
    return {"rebuild": (rebuilt - x).square().mean(), "sparsity": 1e-4 * features.abs().mean()}


torch.manual_seed(0)
parts = {"trunk": stack(8, 32, 32, 32, 32, 16), "router": stack(16, 16, 4), "codes": nn.Embedding(4, 16)}
model = nn.ModuleDict({**parts, "decoder": stack(16, 32, 32, 32, 32, 8)})
Path("report.html").write_text(gradbridge.diagnose(loss, model, torch.rand(64, 8)).to_html())
