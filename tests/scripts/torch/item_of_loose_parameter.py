"""item() cuts the scale, which the forward pass does read."""

# kind: left_framework
import torch

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
loc, raw = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
opt = torch.optim.SGD([loc, raw], lr=0.05)
for step in range(20):
    opt.zero_grad()
    scale = raw.exp().item()  # culprit
    loss = (loc + scale * x[:, :1] - y).square().mean()
    loss.backward()
    opt.step()
    if step in (0, 19):
        print(step, loss.item())
