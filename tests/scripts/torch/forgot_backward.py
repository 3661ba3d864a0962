"""backward is never called, so step has nothing to apply."""

# kind: not_updated
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward  # noqa: B018
    opt.step()  # culprit
    if step in (0, 119):
        print(step, loss.item())
