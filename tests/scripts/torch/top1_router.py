"""A top-1 weight divided by itself is 1, so the router gets only rounding noise."""

# kind: vanishing
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
gate, experts = nn.Linear(8, 4), nn.Linear(8, 4)
opt = torch.optim.Adam([*gate.parameters(), *experts.parameters()], lr=0.01)
for step in range(120):
    opt.zero_grad()
    w, i = gate(x).softmax(-1).topk(1)
    w = w / w.sum(-1, keepdim=True)  # culprit
    loss = nn.functional.mse_loss(w * experts(x).gather(1, i), y)
    loss.backward()
    opt.step()
    if step in (0, 119):
        print(step, loss.item())
print(gate.weight.grad.norm(), experts.weight.grad.norm())
