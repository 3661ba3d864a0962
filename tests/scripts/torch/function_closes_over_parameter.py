"""A custom Function reads a parameter that is not its input, as an adjoint solver may."""

# kind: not_recorded
import torch
from torch import nn

torch.manual_seed(0)
layer, decay = nn.Linear(4, 1), nn.Parameter(torch.tensor(0.5))


class Damp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h * decay  # culprit

    @staticmethod
    def backward(ctx, g):
        return g * decay


opt = torch.optim.SGD([*layer.parameters(), decay], lr=0.05)
for _ in range(12):
    opt.zero_grad()
    Damp.apply(layer(torch.randn(8, 4))).square().mean().backward()  # culprit
    opt.step()
print(decay.grad)
