"""PyTorch warns once, from the line of backward(), of a hook on a module whose input needs no gradient."""

import warnings
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
model.register_full_backward_hook(lambda module, into, out: None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
with warnings.catch_warnings(record=True) as told:
    warnings.simplefilter("default")
    for _ in range(30):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        (model(x)[:, 0] - x.sum(1)).square().mean().backward()
        optimizer.step()
print([(Path(each.filename).name, each.lineno) for each in told if "backward hook" in str(each.message)])
