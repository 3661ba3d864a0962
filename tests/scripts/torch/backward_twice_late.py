"""From step 50 on, the loss keeps a piece of the previous step's graph."""

# kind: backward_failed
# step: 52
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
previous = 0
for step in range(60):
    opt.zero_grad()
    out = model(x)  # culprit
    loss = nn.functional.mse_loss(out, y) + (out - previous).square().mean()
    previous = out if step >= 50 else out.detach()
    loss.backward()
    opt.step()
    if step in (0, 59):
        print(step, loss.item())
