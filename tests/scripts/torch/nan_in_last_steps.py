"""A bad batch in step 301 makes every weight NaN, and the run ends 14 steps later."""

# kind: forward
# step: 301
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
weights = torch.full((400,), 2.0)
weights[300] = -1
for step in range(315):
    opt.zero_grad()
    w = weights[step].log()  # culprit
    loss = w * nn.functional.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    if step in (0, 314):
        print(step, loss.item())
print(all(p.isnan().any() for p in model.parameters()))
