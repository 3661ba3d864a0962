"""A ReLU net has no second derivative, so the residual's gradient is exactly zero."""

# kind: dead_term
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))  # culprit
opt = torch.optim.SGD(model.parameters(), lr=0.05)
t = torch.linspace(0, 1, 20)[:, None].requires_grad_()
for step in range(20):
    (du,) = torch.autograd.grad(model(t).sum(), t, create_graph=True)  # culprit
    (ddu,) = torch.autograd.grad(du.sum(), t, create_graph=True)  # culprit
    residual = (ddu + t.sin()).square().mean()  # culprit
    loss = residual + model(torch.ones(1, 1)).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step in (0, 19):
        print(step, loss.item())
print(ddu.abs().max().item(), residual.item())
