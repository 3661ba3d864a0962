"""A checkpoint runs its block again in the device's thread, where a compiled one must be what it was."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.up(self.norm(x)).tanh())


def train(reentrant):
    """The last loss, and how many graphs were compiled."""
    torch.manual_seed(0)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    blocks = nn.ModuleList([Block(), Block()]).to("sim")
    blocks[0].compile(backend="aot_eager")
    blocks[1] = torch.compile(blocks[1], backend="aot_eager")
    optimizer, x = torch.optim.SGD(blocks.parameters(), 1e-2), torch.randn(8, 16).to("sim")
    for _ in range(14):
        optimizer.zero_grad()
        h = x.detach().requires_grad_(reentrant)
        for block in blocks:
            h = h + checkpoint(block, h, use_reentrant=reentrant)
        loss = h.square().mean()
        loss.backward()
        optimizer.step()
    return loss.item(), torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_in_a_checkpoint(reentrant):
    plain = train(reentrant)
    with gradbridge.watch() as watcher:
        assert train(reentrant) == plain
    assert watcher.ok and plain[1]
