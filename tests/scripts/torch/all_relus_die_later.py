"""Every ReLU dies after step 3; the gradients are exactly zero afterwards."""

# kind: zeroed
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(300):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)  # culprit
    loss.backward()
    opt.step()
    if step == 2:
        model[0].bias.data -= 20
    if step in (0, 299):
        print(step, loss.item())
print([p.grad.norm().item() for p in model.parameters()])
