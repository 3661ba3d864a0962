"""Every weight is frozen and the optimizer's groups are empty, as for a reloaded adapter."""

# kind: not_trainable
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 1))
model.requires_grad_(False)  # culprit
opt = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.requires_grad]}])  # culprit
model[0].register_forward_hook(lambda module, args, out: out.requires_grad_())
x = torch.randint(0, 10, (64,))
for step in range(20):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()  # culprit
    opt.step()
    if step in (0, 19):
        print(step, loss.item())
