"""Healthy: after training, gradients are taken 150 times to estimate curvature, with no update."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(20):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
curvature = 0.0
for row in range(150):
    model.zero_grad()
    (model(x[row % 64]) - y[row % 64]).square().sum().backward()
    curvature += model[0].weight.grad.square().sum().item()
print(curvature)
