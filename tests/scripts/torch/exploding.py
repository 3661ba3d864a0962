"""The learning rate is too high: gradient norms grow to Inf."""

# kind: exploding
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.6)  # culprit
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    opt.step()  # culprit
    if step in (0, 119):
        print(step, loss.item())
