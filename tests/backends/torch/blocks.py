"""PyTorch's building blocks for the conformance kit and the random programs."""

import torch
from torch import nn

from gradbridge.testing import Blocks


def parameter(array, trainable=True):
    return nn.Parameter(torch.tensor(array), requires_grad=trainable)


def gradients(loss, params):
    value = loss(params)
    if value.requires_grad:
        value.backward()
    return {name: None if p.grad is None else p.grad.numpy() for name, p in params.items()}


def unrecorded(x):
    with torch.no_grad():
        return x * 1.0


def overwritten(x):
    y = x.exp()
    return y.add_(1.0)


def stateful():
    model = nn.BatchNorm1d(2)
    data = torch.arange(6.0).reshape(3, 2)
    return model, lambda model: model(data).exp().sum(), model.running_mean.numpy


BLOCKS = Blocks(
    backend="torch",
    parameter=parameter,
    value=lambda p: p.detach().numpy(),
    sum=torch.sum,
    tanh=torch.tanh,
    gradients=gradients,
    cuts={
        "stop_gradient": lambda x: x.detach(),
        "non_differentiable": lambda x: x.round(),
        "left_framework": lambda x: torch.tensor(x.tolist()),
        "state_write": lambda x: nn.Parameter(x),
        "not_recorded": unrecorded,
        "no_gradient_rule": lambda x: 1.0 + torch.special.gammaincc(x, torch.ones(3)),
    },
    relu=lambda x: x.relu(),
    sqrt=lambda x: x.sqrt(),
    log=lambda x: x.log(),
    failing=overwritten,
    frozen_parameter=lambda array: parameter(array, trainable=False),
    integer_parameter=lambda array: parameter(array, trainable=False),
    stateful=stateful,
    sparse_rows=lambda rows, values, shape: torch.sparse_coo_tensor(
        torch.tensor(rows)[None], torch.tensor(values), shape, check_invariants=True
    ),
    trains=True,
)
