"""Three updates in four reuse the gradients of earlier batches."""

# kind: stale_gradient
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for _ in range(20):
    optimizer.zero_grad()
    for inputs, targets in zip(x.chunk(4), y.chunk(4), strict=True):
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()  # culprit
