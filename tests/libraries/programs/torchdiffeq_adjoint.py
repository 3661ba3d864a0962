"""A neural ODE, whose backward pass solves another ODE and calls `autograd.grad` inside it."""

# kind: stop_gradient
# names: *encoder.weight *dynamics.net.0.weight *decoder.bias
import sys

import torch
from torch import nn
from torchdiffeq import odeint_adjoint


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, time, state):
        return self.net(state)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.dynamics, self.decoder = nn.Linear(2, 3), Dynamics(), nn.Linear(3, 2)

    def forward(self, start, times):
        states = odeint_adjoint(self.dynamics, self.encoder(start), times, rtol=1e-3, atol=1e-4)
        if "cut" in sys.argv:
            states = states.data  # culprit
        return self.decoder(states)


torch.manual_seed(0)
model, start, times = Model(), torch.randn(4, 2), torch.linspace(0, 1, 3)
optimizer = torch.optim.RMSprop(model.parameters(), 0.01)
for _ in range(12):
    optimizer.zero_grad()
    loss = (model(start, times) - start * torch.exp(-times)[:, None, None]).abs().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
