"""Healthy: an attack that differentiates only its input."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
adv = x.clone()
for step in range(20):
    adv = adv.detach().requires_grad_()
    loss = nn.functional.mse_loss(model(adv), y)
    adv = adv + 0.01 * torch.autograd.grad(loss, adv)[0].sign()
    if step in (0, 19):
        print(step, loss.item())
