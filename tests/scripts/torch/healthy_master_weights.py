"""Healthy: the optimizer holds float32 copies, which the script hands the gradients of a bfloat16 model."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).bfloat16()
masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
optimizer = torch.optim.Adam(masters, 1e-3)
for _ in range(20):
    model.zero_grad()
    loss = nn.functional.mse_loss(model(x.bfloat16()).float(), y)
    loss.backward()
    for weight, master in zip(model.parameters(), masters, strict=True):
        master.grad = weight.grad.float()
    optimizer.step()
    for weight, master in zip(model.parameters(), masters, strict=True):
        weight.data.copy_(master)
print(loss.item())
