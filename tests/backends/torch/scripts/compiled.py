"""The model, or the whole step, goes through torch.compile. The backend prints each graph that it gets."""

import sys

import torch
from torch import nn


def backend(graph, inputs):
    print([node.name for node in graph.graph.nodes])
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def train(x):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if "step" in sys.argv:
    train = torch.compile(train, backend=backend)
else:
    model = torch.compile(model, backend=backend, fullgraph=True)
for _ in range(14):
    print(train(torch.randn(8, 4)).item())
