"""After a zero-initialised head, value_and_grad must still raise for a round() that starts at step 3."""

import sys

import torch
from torch import nn

import gradbridge

torch.manual_seed(0)
model, x = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)}), torch.randn(6, 4)
nn.init.zeros_(model.head.weight)


def loss(model, step):
    hidden = model.body(x)
    return (model.head(hidden.round() if step >= 3 else hidden) - 1).square().mean()


for step in range(8):
    try:
        _, grads = gradbridge.value_and_grad(loss, model, step)
    except gradbridge.GradientError:
        sys.exit(step != 3)
    print(step, grads["body.weight"].norm().item())
    for gradient, parameter in grads.pairs():
        parameter.data -= 0.1 * gradient
sys.exit(1)
