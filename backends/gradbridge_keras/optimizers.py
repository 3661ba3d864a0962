"""What a Keras optimizer updates, by one rule for every engine and for Keras 2."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import is_instance
from gradbridge_keras import internals


def optimizer_variables(optimizer: Any) -> list[Any] | None:
    """The variables that a Keras 3 optimizer was built for. None if it is something else."""
    if not is_instance(optimizer, "keras", "Optimizer"):
        return None
    return internals.built_variables(innermost(optimizer))


def is_unbuilt(optimizer: Any) -> bool:
    """Whether it has no variables yet. It takes what its first step brings, so none is missing from it."""
    if optimizer_variables(optimizer) is not None:
        return not optimizer_variables(optimizer)
    return hasattr(optimizer, "apply_gradients") and not legacy_keys(optimizer)


def legacy_keys(optimizer: Any) -> list[Any]:
    """TensorFlow's unique key of each variable that a Keras 2 optimizer holds."""
    return internals.variable_keys(innermost(optimizer))


def innermost(optimizer: Any) -> Any:
    """A wrapper that scales the loss knows the variables through its inner optimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def learning_rate(optimizer: Any) -> Any:
    """A number or a scalar of the engine. None if only the script's own code, which may not run, knows it."""
    inner = innermost(optimizer)
    setting = internals.rate_setting(inner)
    if not callable(setting):
        return setting
    is_built_in = type(setting).__module__.partition(".")[0] in ("keras", "tf_keras")
    return setting(update_counter(inner)) if is_built_in and update_counter(inner) is not None else None


def loss_scale(optimizer: Any) -> Any:
    """By how much it multiplies a loss, as a number or a variable. None if it does not."""
    if hasattr(optimizer, "get_scaled_loss"):
        return internals.scale_of(optimizer)
    if hasattr(optimizer, "inner_optimizer"):
        return getattr(optimizer, "dynamic_scale", getattr(optimizer, "initial_scale", None))
    return getattr(optimizer, "loss_scale_factor", None)


def finite_steps(optimizer: Any) -> Any:
    """The variable in which a dynamic loss scaler counts the steps since its scale changed, or None."""
    return getattr(optimizer, "step_counter", getattr(optimizer, "dynamic_counter", None))


def update_counter(optimizer: Any) -> Any:
    """The variable that counts the calls of `apply`, or None."""
    return internals.iterations(innermost(optimizer))


def calls_per_update(optimizer: Any) -> int:
    """An optimizer that accumulates changes the weights only in the last of this many calls."""
    return int(getattr(innermost(optimizer), "gradient_accumulation_steps", None) or 1)
