"""sqrt at 0 gives a NaN gradient in step 4; Normal then rejects its NaN mean."""

# kind: backward
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(20):
    opt.zero_grad()
    mean = model(x)
    loss = -torch.distributions.Normal(mean, 1.0).log_prob(y).mean()
    loss = loss + (mean * abs(step - 3)).square().sum().sqrt() / 100  # culprit
    loss.backward()
    opt.step()
    if step in (0, 19):
        print(step, loss.item())
