"""Reading the autograd graph of an untraced step: where its NaN was born, and which node raised.

Autograd keeps only some values, and nothing that was computed from data alone. So an operation is named only
if no other can be the origin.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from gradbridge.plugin import TOTAL, Flow, Graph, Health
from gradbridge_torch import internals
from gradbridge_torch.measuring import health_of, range_of
from gradbridge_torch.tracing.backward import is_freed, is_overwritten
from gradbridge_torch.tracing.history import functions_behind, lacks_rule, leaf_of, op_of
from gradbridge_torch.tracing.rules import ROLES, names
from gradbridge_torch.watching.lines import Place

# These keep their input and not their result, so they are applied once more.
_RECOMPUTED = names("log log2 log10 log1p acos asin acosh atanh erfinv lgamma")
# What these can make of finite numbers. Anything else was in their input.
_MAKES = {"sqrt": Health.NAN, "rsqrt": Health.NONFINITE, "exp": Health.INF, "reciprocal": Health.INF}
# From finite numbers of moderate size these, and all that have a role, make only finite ones.
_HARMLESS = names(
    "t transpose permute unsafe_view reshape_alias as_strided select slice index index_select gather split "
    "split_with_sizes unbind cat copy_slices embedding mm bmm mv dot abs sin cos min max minimum maximum "
    "amax amin topk leaky_relu native_layer_norm native_batch_norm native_group_norm native_dropout "
    "mse_loss smooth_l1_loss huber_loss where masked_fill linalg_vector_norm norm cumsum"
)


class LiveGraph:
    """`variables` are tensors that the script holds. They show values that autograd has not kept."""

    def __init__(self, loss: Any, variables: Iterable[Any]) -> None:
        self._root = loss.grad_fn
        self._values: dict[Any, Any] = {}
        self._constants: dict[Any, list[Any]] = {}
        self._saved = {function: _saved_or_nothing(function) for function in functions_behind([self._root])}
        for tensor in (loss, *variables):
            if tensor.grad_fn in self._saved:
                self._values[tensor.grad_fn] = tensor
        for function, saved in self._saved.items():
            self._take_values(function, saved)

    def birth(
        self, places: Mapping[Any, Place], without_data: Collection[Any]
    ) -> tuple[Place, Health] | None:
        """The operation that made the NaN or Inf from finite values, and what it made."""
        function = self._root
        while True:
            unseen, seen = self._region(function)
            nonfinite = [other for other in seen if self._health(other) & Health.NONFINITE]
            if not nonfinite:
                break
            function = min(
                nonfinite, key=lambda f: (self._health(f) != Health.NAN, internals.sequence_number(f))
            )
        health, region = self._health(function), [function, *unseen]
        constants = [constant for each in region for constant in self._constants.get(each, ())]
        if leaf_of(function) is not None or any(health_of(each) & Health.NONFINITE for each in constants):
            return None
        suspects = [
            each for each in region if self._may_turn_nonfinite(each, health if each is function else None)
        ]
        found = {places.get(suspect) for suspect in suspects}
        if len(found) != 1 or (unseen and any(_is_huge(self._values[other]) for other in seen)):
            return None
        is_evident = all(op_of(each) == "div" and self._divisor(each) is not None for each in suspects)
        if not is_evident and any(self._reads_unseen_data(f) for f in region if f not in without_data):
            return None
        place = found.pop()
        return None if place is None else (place, health)

    def _take_values(self, function: Any, saved: Mapping[str, Any]) -> None:
        if (leaf := leaf_of(function)) is not None:
            self._values[function] = leaf
        for name, tensor in saved.items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor.grad_fn is not None:
                self._values.setdefault(tensor.grad_fn, tensor)
            elif not tensor.requires_grad and not name.startswith("result"):
                self._constants.setdefault(function, []).append(tensor)
        if function not in self._values and (result := _recomputed(op_of(function), saved)) is not None:
            self._values[function] = result

    def _health(self, function: Any) -> Health:
        return health_of(self._values[function])

    def _region(self, function: Any) -> tuple[list[Any], list[Any]]:
        """The nodes behind one whose values are unknown, and the nearest ones whose values are known."""
        region, met = [function], {None, function}
        known: list[Any] = []
        for current in region:
            for earlier, _ in current.next_functions:
                if earlier not in met:
                    met.add(earlier)
                    (known if earlier in self._values else region).append(earlier)
        return region[1:], known

    def _may_turn_nonfinite(self, function: Any, result: Health | None) -> bool:
        op, saved = op_of(function), self._saved[function]
        if op == "div":
            return (divisor := self._divisor(function)) is None or bool((divisor == 0).any())
        if op in ("softmax", "log_softmax") and result is not None:
            # A row that is masked throughout.
            return any(op_of(earlier) == "masked_fill" for earlier, _ in function.next_functions)
        if op in _MAKES and result is not None:
            return bool(result & _MAKES[op])
        if op == "mean":
            return 0 in saved.get("self_sym_sizes", ())
        return op not in _HARMLESS and op not in ROLES

    def _divisor(self, function: Any) -> Any:
        divisor = self._saved[function].get("other")
        return torch.as_tensor(divisor) if isinstance(divisor, (torch.Tensor, int, float)) else None

    def _reads_unseen_data(self, function: Any) -> bool:
        """A sum keeps neither operand, and one that is data has no node either."""
        op = op_of(function)
        keeps_nothing = ROLES.get(op) in ("sum", "stack") or op in ("cat", "where", "copy_slices")
        return keeps_nothing and any(earlier is None for earlier, _ in function.next_functions)


def flow_from(birth: tuple[Place, Health], nonfinite: Sequence[str] = ()) -> Flow:
    """The step in outline: the parameters whose gradient is not finite, and the birth as the loss."""
    (op, location), health = birth
    graph = Graph()
    sources = [graph.add("finite values"), *map(graph.add_parameter, nonfinite)]
    node = graph.terms[TOTAL] = graph.add(op, location, sources)
    return Flow(graph, {node: health}, dict.fromkeys(sources[1:], Health.NAN), {})


def failing_function(roots: Sequence[Any], error: BaseException, fresh_from: int, is_readable: bool) -> Any:
    """The node at which a backward pass has raised, or None. Autograd runs the latest nodes first."""
    functions = [f for f in functions_behind(root.grad_fn for root in roots) if f.next_functions]
    for function in sorted(functions, key=internals.sequence_number, reverse=True):
        if lacks_rule(function):
            return function
        try:
            if is_readable:
                internals.saved_by(function)
        except RuntimeError as own:
            # The failed pass has itself freed the nodes of this step that it got through.
            is_old = internals.sequence_number(function) < fresh_from
            if (is_overwritten(error) and is_overwritten(own)) or (is_freed(error) and is_old):
                return function
    return None


def _saved_or_nothing(function: Any) -> dict[str, Any]:
    try:
        return internals.saved_by(function)
    except RuntimeError:
        return {}


def _recomputed(op: str, saved: Mapping[str, Any]) -> Any:
    operands = [saved.get("self"), *([saved.get("exponent")] if op == "pow" else [])]
    if (op != "pow" and op not in _RECOMPUTED) or any(operand is None for operand in operands):
        return None
    with torch.no_grad():
        return getattr(torch, op)(*operands)


def _is_huge(tensor: Any) -> bool:
    """Whether a product of such values may overflow."""
    ends = range_of(tensor)
    return ends is not None and max(-ends[0].item(), ends[1].item()) > torch.finfo(ends[0].dtype).max ** 0.5
