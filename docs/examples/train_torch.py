"""The loss falls a little, and the encoder never learns."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"encoder": nn.Linear(8, 4), "codes": nn.Embedding(4, 8)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(64, 8)

for _ in range(5):
    code = model.encoder(x).argmax(-1)
    loss = (model.codes(code) - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
