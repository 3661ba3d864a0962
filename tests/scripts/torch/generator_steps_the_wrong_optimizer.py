"""Of two gradient calls, the second is followed by the optimizer of the first."""

# kind: not_updated
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x[:, :1] * x[:, 1:2] + x[:, 2:3]
generator, critic = nn.Linear(8, 8), nn.Linear(8, 1)
for_generator, for_critic = (torch.optim.Adam(part.parameters()) for part in (generator, critic))
softplus = nn.functional.softplus
for _ in range(30):
    for_critic.zero_grad()
    (softplus(-critic(x)) + softplus(critic(generator(x).detach()))).mean().backward()
    for_critic.step()
    for_generator.zero_grad()
    softplus(-critic(generator(x))).mean().backward()  # culprit
    for_critic.step()
