"""round cuts the gradient of the attacked input, which is all zeros."""

# kind: non_differentiable
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
adv = x.clone()
for step in range(20):
    adv = adv.detach().requires_grad_()
    z = (adv * 255).round() / 255  # culprit
    loss = nn.functional.mse_loss(model(z), y)
    loss.backward()
    adv = adv + 0.01 * adv.grad.sign()
    if step in (0, 19):
        print(step, loss.item())
print((adv - x).abs().max().item())
