"""A detach inside a compiled model."""

# kind: stop_gradient
# options: --eager
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, h):
        return self.second(self.first(h).detach())  # culprit


model = torch.compile(Net(), fullgraph=True, backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for _ in range(12):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
