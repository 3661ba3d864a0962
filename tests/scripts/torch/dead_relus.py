"""31 of 32 units are dead."""

# kind: dead_units
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
with torch.no_grad():
    model[0].bias[1:] = -10  # culprit
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)  # culprit
    loss.backward()
    opt.step()
    if step in (0, 119):
        print(step, loss.item())
print((model[0].bias.grad == 0).sum())
