"""Healthy: a right rule with a kink, in float32."""

# options: --verify
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        context.save_for_backward(h)
        return torch.where(h > 0, h, 0.1 * h)

    @staticmethod
    def backward(context, upstream):
        (h,) = context.saved_tensors
        return upstream * torch.where(h > 0, 1.0, 0.1)


first, second = nn.Linear(8, 32), nn.Linear(32, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.02)
for _ in range(20):
    optimizer.zero_grad()
    loss = (second(Leaky.apply(first(x))) - y).square().mean()
    loss.backward()
    optimizer.step()
print(loss.item())
