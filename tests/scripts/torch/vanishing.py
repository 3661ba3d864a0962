"""The first layers' gradients are far too small to change a float32 weight."""

# kind: vanishing
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(*[m for _ in range(20) for m in (nn.Linear(8, 8), nn.Sigmoid())], nn.Linear(8, 1))
first = model[0].weight.detach().clone()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)  # culprit
    loss.backward()
    opt.step()
    if step in (0, 119):
        print(step, loss.item())
print(model[0].weight.grad.norm(), torch.equal(first, model[0].weight))
