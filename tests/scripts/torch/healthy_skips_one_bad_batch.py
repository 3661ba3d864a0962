"""Healthy: the script itself skips the one batch that gives NaN, and goes on to learn."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for step in range(120):
    optimizer.zero_grad()
    weights = torch.full((64, 1), float(step != 40))
    loss = (weights * (model(x) - y).square()).sum() / weights.sum()
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
print(loss.item())
