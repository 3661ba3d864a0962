"""Healthy: batch norm cancels a bias exactly, in a layer whose second pass has a weight of 0 for now."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4, 0.8), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
pair = torch.tensor([[1.0], [-1.0]])
nn.init.zeros_(model[0].bias)
for _ in range(3):
    optimizer.zero_grad()
    real, fake = pair * torch.randn(8), torch.randn(2, 8)
    loss = (model(real) - pair).square().mean() - 0.0 * model(fake).mean()
    loss.backward()
    optimizer.step()
print(loss.item(), model[0].bias.grad.tolist())
