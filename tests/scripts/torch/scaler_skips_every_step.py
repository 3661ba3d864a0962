"""A NaN derivative makes the scaler skip every step from 21 to the end."""

# kind: backward
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler("cpu")
for step in range(45):
    opt.zero_grad()
    with torch.autocast("cpu", torch.float16):
        out = model(x)
        loss = nn.functional.mse_loss(out, y) + (out * (step < 20)).square().sum().sqrt() / 100  # culprit
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    if step in (0, 44):
        print(step, loss.item())
print(scaler.get_scale())
