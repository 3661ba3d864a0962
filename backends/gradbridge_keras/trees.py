"""Letting `keras.tree` map over the result of `value_and_grad`."""

from __future__ import annotations

import functools
import sys
from typing import Any

from gradbridge import NamedGradients


def register_gradients_with_keras() -> None:
    """Except on PyTorch, Keras walks trees with optree, which takes an unknown dict for a leaf."""
    if "keras" in sys.modules and "optree" in sys.modules:
        _register(sys.modules["optree"])


@functools.cache
def _register(optree: Any) -> None:
    optree.register_pytree_node(
        NamedGradients,
        lambda gradients: (list(gradients.values()), gradients.layout(), tuple(map(str, gradients))),
        lambda layout, values: layout.holding(values),
        namespace="keras",
    )
