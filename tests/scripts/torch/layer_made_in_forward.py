"""A new random layer is made in every forward pass."""

# kind: not_in_optimizer
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)

    def forward(self, h):
        return nn.Linear(8, 1)(self.body(h).tanh())  # culprit


model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    if step in (0, 119):
        print(step, loss.item())
