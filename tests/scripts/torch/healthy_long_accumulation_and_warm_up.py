"""Healthy: 32 batches to an update, and a learning rate that starts and ends at 0."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 3, max(0, (8 - n) / 5)))
for step in range(320):
    loss = (model(x[step % 32 :: 32]) - y[step % 32 :: 32]).square().mean()
    (loss / 32).backward()
    if step % 32 == 31:
        optimizer.step()
        schedule.step()
        optimizer.zero_grad(set_to_none=False)
print(loss.item())
