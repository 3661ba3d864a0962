"""Healthy: residual branches scaled by 1e-6 get tiny gradients, and Adam trains them all the same."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(6))
scales, head = nn.Parameter(torch.full((6, 8), 1e-6)), nn.Linear(8, 1)
optimizer = torch.optim.Adam([*blocks.parameters(), scales, *head.parameters()], 0.003)
for _ in range(150):
    h = x
    for block, scale in zip(blocks, scales, strict=True):
        h = h + scale * block(h)
    loss = (head(h) - y).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
