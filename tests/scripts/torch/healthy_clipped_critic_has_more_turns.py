"""Healthy: a clipped critic sends back a tiny gradient, on which RMSprop trains at every fifth turn."""

import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(64, 8)
generator, critic = (
    nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, size))
    for size in (8, 1)
)
for_generator, for_critic = (torch.optim.RMSprop(net.parameters(), 5e-5) for net in (generator, critic))
for step in range(30):
    for_critic.zero_grad()
    (critic(generator(torch.randn_like(x))).mean() - critic(x + 2).mean()).backward()
    for_critic.step()
    for weight in critic.parameters():
        weight.data.clamp_(-0.002, 0.002)
    if step % 5 == 4:
        for_generator.zero_grad()
        (-critic(generator(torch.randn_like(x))).mean()).backward()
        for_generator.step()
print(generator[0].weight.sum().item())
