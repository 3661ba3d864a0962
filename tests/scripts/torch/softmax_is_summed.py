"""The sum of a softmax is constant, so the gate drifts on rounding noise."""

# kind: vanishing
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
gate, expert = nn.Linear(8, 4), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*gate.parameters(), *expert.parameters()], 0.01)
for _ in range(30):
    weight = gate(x).softmax(-1).sum(-1, keepdim=True)  # culprit
    optimizer.zero_grad()
    nn.functional.mse_loss(expert(x) * weight, y).backward()
    optimizer.step()
