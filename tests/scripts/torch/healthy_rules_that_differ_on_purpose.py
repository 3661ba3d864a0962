"""Healthy: a straight-through rounding and a gradient reversal. Notes are allowed."""

# options: --verify
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        context.save_for_backward(h)
        return (4 * h).round() / 4

    @staticmethod
    def backward(context, upstream):
        (h,) = context.saved_tensors
        return upstream * (h.abs() < 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h.clone()

    @staticmethod
    def backward(context, upstream):
        return -0.1 * upstream


first, second = nn.Linear(8, 32), nn.Linear(32, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.02)
for _ in range(20):
    optimizer.zero_grad()
    loss = (second(Rounded.apply(Reversed.apply(first(x)))) - y).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
