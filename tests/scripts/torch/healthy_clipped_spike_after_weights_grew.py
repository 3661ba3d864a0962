"""Healthy: weights that start small have grown in training, and the last batch is an outlier."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
weight = nn.Parameter(0.01 * torch.randn(8, 1))
optimizer = torch.optim.Adam([weight], 0.05)
for scale in [1.0] * 56 + [1e3]:
    optimizer.zero_grad()
    nn.functional.mse_loss(scale * x @ weight, y).backward()
    nn.utils.clip_grad_norm_([weight], 1.0)
    optimizer.step()
print(weight.norm().item())
