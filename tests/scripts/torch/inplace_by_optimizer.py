"""The critic steps between the forward pass and the generator's backward pass."""

# kind: backward_failed
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
gen, critic = nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
opt_g, opt_d = (torch.optim.Adam(m.parameters()) for m in (gen, critic))
for step in range(120):
    score = critic(gen(x))
    loss_d, loss = score.mean() - critic(x).mean(), -score.mean()
    opt_d.zero_grad()
    loss_d.backward(retain_graph=True)
    opt_d.step()  # culprit
    opt_g.zero_grad()
    loss.backward()
    opt_g.step()
    if step in (0, 119):
        print(step, loss.item())
