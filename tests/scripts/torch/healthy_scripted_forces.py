"""Healthy: a TorchScript energy model takes forces with autograd.grad."""

import torch
from torch import nn


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))

    def forward(self, positions):
        positions = positions.requires_grad_(True)
        slope = torch.autograd.grad([self.energy(positions).sum()], [positions], create_graph=True)[0]
        assert slope is not None
        return -slope


torch.manual_seed(0)
model = torch.jit.script(Forces()) if hasattr(torch.jit, "script") else Forces()  # PyTorch 2.16 has none.
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(12):
    positions = torch.randn(6, 3)
    optimizer.zero_grad()
    loss = (model(positions.clone()) + positions).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
