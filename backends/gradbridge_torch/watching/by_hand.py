"""What the script's own lines do with `.grad` in a traced step: read it, or update a weight with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gradbridge.plugin import Location
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.watching.registry import ParameterRegistry
from gradbridge_torch.watching.updates import Leftovers, Updates


class ByHand:
    """Collects from one gradient call to the next. All tables go by the identity of the parameter."""

    def __init__(self, registry: ParameterRegistry, updates: Updates) -> None:
        self._registry, self._updates = registry, updates
        self._read: dict[int, Location | None] = {}
        self._written: dict[int, tuple[Any, Location | None]] = {}
        self._reused: set[int] = set()
        self._by_address: dict[int, Any] = {}
        self.new_values: dict[int, tuple[int, Location | None]] = {}
        """By the identity of a result such as `w - rate * w.grad` that nothing has used yet."""

    def read(self, parameter: Any) -> None:
        self._read.setdefault(id(parameter), LOCATOR.here())

    def cleared(self, parameter: Any) -> None:
        self._updates.clearing([parameter])

    def written(self, target: Any) -> None:
        """Something that comes from a gradient is about to be written to a tensor."""
        parameter = self._parameter_at(target)
        if parameter is not None and id(parameter) not in self._written:
            leftovers = self._updates.leftovers.setdefault(self, Leftovers())
            if not self._written:
                self._reused = leftovers.reused()
                leftovers.used(self._by_address.values())
            self._written[id(parameter)] = parameter, LOCATOR.here()

    def combined(self, operands: Iterable[Any], result: Any) -> None:
        """Something that comes from a gradient has been added to the operands, or taken from them."""
        for parameter in map(self._parameter_at, operands):
            if parameter is not None:
                self.new_values[id(result)] = id(parameter), LOCATOR.here()

    def tell(self) -> None:
        """What an optimizer holds is its business, as when weights are pushed uphill for a second pass."""
        if self._read or self._written:
            held = self._registry.held() or ()
            updated = {key for update in self._updates.latest.values() for key in update.held}
            if written := [pair for key, pair in self._written.items() if key not in held]:
                parameters = [parameter for parameter, _ in written]
                self._updates.applied("by hand", parameters, dict, written[0][1], self._reused.copy)
            dropped = {key: at for key, at in self.new_values.values() if key not in self._written}
            self._updates.tell("dropped", {key: at for key, at in dropped.items() if key not in updated})
            used = updated.union(self._written, dropped)
            self._updates.tell("read", {key: at for key, at in self._read.items() if key not in used})
        else:
            self._updates.tell_if_unused()
        self._read, self._written, self._by_address, self.new_values = {}, {}, {}, {}

    def _parameter_at(self, tensor: Any) -> Any:
        """`w.data` is another tensor with the same memory."""
        if not self._by_address:
            known = self._registry.of_this_thread(self._registry.known).values()
            self._by_address = {_address(t): t for t in known if t.requires_grad and _address(t)}
        parameter = self._by_address.get(_address(tensor))
        return parameter if parameter is not None and parameter.shape == tensor.shape else None


def _address(tensor: Any) -> int:
    try:
        return int(tensor.data_ptr())
    except RuntimeError:  # Sparse and wrapped tensors show none.
        return 0
