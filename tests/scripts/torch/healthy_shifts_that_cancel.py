"""Healthy: a key bias and a bias before batch norm get only rounding noise, as in most real models."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
layers = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("stem", "query", "key", "value")})
layers.update({"norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 1)})
optimizer = torch.optim.SGD(layers.parameters(), 0.05)
for _ in range(150):
    h = layers.norm(layers.stem(x))
    h = h + (layers.query(h) @ layers.key(h).T).softmax(-1) @ layers.value(h)
    loss = (layers.head(h) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
