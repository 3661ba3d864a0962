"""The script stops at its first NaN loss, in step 4, inside the traced steps."""

# kind: nonfinite_loss
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
weights = torch.tensor([2.0, 2.0, 2.0, -1.0, 2.0])
for step in range(5):
    opt.zero_grad()
    w = weights[step].log()  # culprit
    loss = w * nn.functional.mse_loss(model(x), y)
    if not loss.isfinite():
        print("loss is", loss.item())
        break
    loss.backward()
    opt.step()
    if step in (0, 4):
        print(step, loss.item())
