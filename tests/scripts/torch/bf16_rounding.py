"""Updates of 1e-5 are lost in bfloat16 weights: the LayerNorm weight and the loss never change."""

# kind: not_updated
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 1)).bfloat16()  # culprit
x, y = x.bfloat16(), y.bfloat16()
old = [p.detach().clone() for p in model.parameters()]
opt = torch.optim.AdamW(model.parameters(), lr=1e-5)  # culprit
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    opt.step()  # culprit
    if step in (0, 119):
        print(step, loss.item())
print([(p != q).float().mean().item() for p, q in zip(model.parameters(), old, strict=True)])
