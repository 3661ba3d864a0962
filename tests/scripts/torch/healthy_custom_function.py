"""Healthy. On PyTorch 2.14 a custom Function must run under a watch as it does alone."""

import torch


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value / 2

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


torch.manual_seed(0)
model, x = torch.nn.Linear(3, 1), torch.randn(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    Halved.apply(model(x)).square().mean().backward()
    optimizer.step()
print(model.bias.item())
