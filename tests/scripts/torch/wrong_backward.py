"""The hand-written backward has the wrong sign."""

# kind: wrong_gradient
# options: --verify
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h.sigmoid()

    @staticmethod
    def backward(ctx, g):  # culprit
        (h,) = ctx.saved_tensors
        s = h.sigmoid()
        return -g * (s + h * s * (1 - s))  # culprit


model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
for step in range(120):
    opt.zero_grad()
    loss = nn.functional.mse_loss(model[1](Swish.apply(model[0](x))), y)  # culprit
    loss.backward()
    opt.step()
    if step in (0, 119):
        print(step, loss.item())
