"""On a GPU, Parameter(...).to(device) is a copy that never learns. A dtype stands in for the device."""

# kind: not_in_optimizer
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1).to(torch.float64)
        self.gate = nn.Parameter(torch.ones(4)).to(torch.float64)  # culprit

    def forward(self, x):
        return self.head(x * self.gate)


torch.manual_seed(0)
model, x = Net(), torch.randn(8, 4, dtype=torch.float64)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(15):
    optimizer.zero_grad()
    (model(x) - 1).square().mean().backward()
    optimizer.step()
print(model.gate.tolist())
