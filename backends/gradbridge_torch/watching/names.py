"""What to call a script's models, and the tensors that belong to none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradbridge_torch.parameters import named_modules
from gradbridge_torch.watching.discovery import stored_names
from gradbridge_torch.watching.provenance import Provenance

# A script that makes a new tensor in every step must not cost a search in every step.
_MAX_STORE_SEARCHES = 10


class TensorNames:
    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._store_searches = 0

    def of(
        self, tensors: Sequence[Any], variables: dict[int, tuple[str, Any]], default: str = "input"
    ) -> list[str]:
        """The script's variable, else the tensor's own name, else its key in a library's store."""
        names = {id(tensor): name for tensor in tensors if (name := self.own_name(tensor))}
        names |= {key: name for key, (name, _) in variables.items()}
        nameless = [tensor for tensor in tensors if id(tensor) not in names]
        if nameless and self._store_searches < _MAX_STORE_SEARCHES:
            self._store_searches += 1
            names |= stored_names(nameless)
        return [names.get(id(t), "param" if isinstance(t, torch.nn.Parameter) else default) for t in tensors]

    def own_name(self, tensor: Any) -> str | None:
        """The name of a parameter that no model owns: its attribute, or the layer that it had."""
        if stray := self._provenance.strays.get(id(tensor)):
            return stray.name
        creation = self._provenance.creation_of(tensor)
        return (creation.label or ("param" if creation.is_repeated else None)) if creation else None


def model_name(model: Any, variables: dict[int, tuple[str, Any]]) -> str:
    # Wrappers have the same path as the module inside them, and either may be the one with a name.
    layers = [module for path, module in named_modules(model) if not path]
    names = (variables[id(module)][0] for module in reversed(layers) if id(module) in variables)
    return next(names, type(layers[-1]).__name__)
