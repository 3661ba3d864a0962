"""Healthy: the weights are pushed uphill, differentiated again and put back before each update."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(60):
    (model(x) - y).square().mean().backward()
    pushes = [0.01 * p.grad for p in model.parameters()]
    for p, push in zip(model.parameters(), pushes, strict=True):
        p.data += push
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    for p, push in zip(model.parameters(), pushes, strict=True):
        p.data -= push
    optimizer.step()
    optimizer.zero_grad()
print(loss.item())
