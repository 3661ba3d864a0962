"""One untraced forward and backward pass, for `value_and_grad`."""

from __future__ import annotations

from typing import Any

import torch

from gradbridge.plugin import Differentiation, Problem
from gradbridge_torch.distributed.job import is_data_parallel
from gradbridge_torch.losses import terms_of
from gradbridge_torch.measuring import summarise
from gradbridge_torch.parameters import Inventory
from gradbridge_torch.tracing.backward import gradients_of, has_custom_functions


def differentiate(problem: Problem) -> Differentiation:
    with torch.enable_grad():
        terms, aux = terms_of(problem, problem.call(problem.params))
        roots = list(terms.values())
        total = sum(roots[1:], roots[0])
    inventory = Inventory(problem.params)  # After the call, in which a lazy model makes its parameters.
    variables = inventory.trainable()
    tensors = {name: inventory.tensors[name] for name in variables}
    if is_data_parallel(inventory):
        return Differentiation(total.detach(), aux, _through_engine(total, tensors), variables)
    keep = not callable(problem.loss)
    gradients = gradients_of([total], tensors, keep=keep, reentrant=has_custom_functions([total]))
    # Autograd answers round, sign and sampling with zeros instead of None.
    suspects = [name for name, summary in summarise(gradients).items() if summary and summary.norm == 0]
    return Differentiation(total.detach(), aux, gradients, variables, suspects)


def _through_engine(total: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """DDP and FSDP2 reduce only the gradients that `backward` stores."""
    stored = {name: parameter.grad for name, parameter in parameters.items()}
    try:
        for parameter in parameters.values():
            parameter.grad = None
        if total.requires_grad:
            total.backward()
        return {name: parameter.grad for name, parameter in parameters.items()}
    finally:
        for name, parameter in parameters.items():
            parameter.grad = stored[name]
