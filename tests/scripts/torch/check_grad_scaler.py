"""A healthy float16 run whose scaler backs off for over 10 steps. It is ok, and shows the true loss."""

import torch
from torch import nn

import gradbridge

for stop in (False, True):
    torch.manual_seed(0)
    with gradbridge.watch(stop=stop) as watcher:
        model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)), torch.randn(8, 4)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        for _ in range(40):
            with torch.autocast("cpu", torch.float16):
                loss = (model(x).float() - 300).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert watcher.ok
    assert 0.5 < watcher.reports[0].loss["total"] / loss.item() < 2
