"""Healthy: training with torch.func.grad."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)


def mse(params):
    return nn.functional.mse_loss(torch.func.functional_call(model, params, x), y)


for step in range(20):
    grads, loss = torch.func.grad_and_value(mse)({k: p.detach() for k, p in model.named_parameters()})
    for k, p in model.named_parameters():
        p.grad = grads[k]
    opt.step()
    if step in (0, 19):
        print(step, loss.item())
