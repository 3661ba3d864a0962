# options: --verify
# kind: wrong_gradient
"""A wrong rule is an error also in a kernel that rounds its operands to TF32 and has no float64 path."""

import torch
from torch import nn


def tf32(t):
    if t.dtype != torch.float32:
        raise TypeError("this kernel takes float32")
    return ((t.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def dot(a, b):
    return tf32(a) @ tf32(b)


class FusedTanhLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y = dot(x, w).tanh()
        ctx.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(ctx, grad):  # culprit
        x, w, y = ctx.saved_tensors
        grad = grad * (1 - y)
        return dot(grad, w.T), dot(x.T, grad)


torch.manual_seed(0)
model = nn.ParameterDict({"a": torch.randn(16, 32) / 4, "b": torch.randn(32, 8) / 6})
optimizer, x = torch.optim.SGD(model.parameters(), 0.05), torch.randn(64, 16)
for _ in range(4):
    optimizer.zero_grad()
    (FusedTanhLinear.apply(x @ model["a"], model["b"]) - 0.5).square().mean().backward()
    optimizer.step()
