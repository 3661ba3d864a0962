"""Healthy: the classes get separated, and from then on the loss and every gradient are exactly zero."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
labels = x[:, :1].sign()
x[:, :1] += labels
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for _ in range(300):
    optimizer.zero_grad()
    loss = (1 - labels * model(x)).relu().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
