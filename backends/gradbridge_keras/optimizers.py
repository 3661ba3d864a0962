"""What a Keras optimizer updates, by one rule for every engine and for Keras 2."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import is_instance


def optimizer_variables(optimizer: Any) -> list[Any] | None:
    """The variables that a Keras 3 optimizer was built for. None if it is something else."""
    if not is_instance(optimizer, "keras", "Optimizer"):
        return None
    return list(getattr(innermost(optimizer), "_trainable_variables", ()))


def is_unbuilt(optimizer: Any) -> bool:
    """Whether it has no variables yet. It takes what its first step brings, so none is missing from it."""
    if optimizer_variables(optimizer) is not None:
        return not optimizer_variables(optimizer)
    return hasattr(optimizer, "apply_gradients") and not legacy_keys(optimizer)


def legacy_keys(optimizer: Any) -> list[Any]:
    """How a Keras 2 optimizer knows its variables: by TensorFlow's unique key of each."""
    inner = innermost(optimizer)
    return list(getattr(inner, "_index_dict", None) or getattr(inner, "_slots", None) or ())


def innermost(optimizer: Any) -> Any:
    """A wrapper that scales the loss knows the variables through its inner optimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)
