"""What a script asks of autograd, read from the arguments of its gradient call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradbridge_torch import internals
from gradbridge_torch.tracing.values import tensors_in


class GradientCall(NamedTuple):
    roots: Sequence[Any]
    inputs: Sequence[Any] | None
    """The tensors that the call asks for, if it names them."""
    stores: bool
    """Whether the gradients go to `.grad`, as opposed to being returned."""
    is_recorded: bool = False
    """Whether the gradients can be differentiated in their turn."""

    @classmethod
    def of_grad(cls, outputs: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> GradientCall:
        """torch.func always asks for a graph, which counts only if something beneath its wrapper records."""
        depth = max((sum(t.requires_grad for t in internals.layers_of(root)) for root in outputs), default=0)
        is_wrapped = any(internals.unwrapped(tensor) is not tensor for tensor in inputs)
        roots, asked = ([internals.recorded(tensor) for tensor in each] for each in (outputs, inputs))
        return cls(roots, asked, stores=False, is_recorded=bool(create_graph) and depth > is_wrapped)


def method_call(
    self: Any, gradient: Any = None, retain_graph: Any = None, create_graph: Any = False, inputs: Any = None
) -> GradientCall:
    return GradientCall([self], _listed(inputs), stores=True)


def backward_call(tensors: Any, *others: Any, inputs: Any = None, **options: Any) -> GradientCall:
    return GradientCall(tensors_in([tensors]), _listed(others[4] if len(others) > 4 else inputs), stores=True)


def grad_call(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    *others: Any,
    **options: Any,
) -> GradientCall:
    return GradientCall.of_grad(tensors_in([outputs]), _listed(inputs) or [], create_graph)


def _listed(inputs: Any) -> list[Any] | None:
    if inputs is None:
        return None
    return tensors_in([list(inputs.values()) if isinstance(inputs, Mapping) else inputs])
