"""Which parameters an optimizer updates."""

from __future__ import annotations

from typing import Any

import gradbridge_keras
from gradbridge import UsageError
from gradbridge.plugin import describe_type
from gradbridge_jax import recognition
from gradbridge_jax.models import Model
from gradbridge_jax.trees import flatten, name_of


def held_names(model: Model, optimizer: Any) -> set[str]:
    if recognition.is_nnx_optimizer(optimizer) and model.nnx:
        return _held_by_nnx(model, optimizer)
    if (variables := gradbridge_keras.optimizer_variables(optimizer)) is not None:
        held, takes_all = set(map(id, variables)), gradbridge_keras.is_unbuilt(optimizer)
        return {name for name, slot in model.trainable.items() if takes_all or id(slot.key) in held}
    raise UsageError(
        f"optimizer is a {describe_type(optimizer)}, which holds none of these parameters. Pass an "
        "nnx.Optimizer with an NNX model or a Keras optimizer with a Keras model. For Optax, omit optimizer=."
    )


def _held_by_nnx(model: Model, optimizer: Any) -> set[str]:
    """It keeps no reference to the model: it has a filter, and a state for each parameter that passed it."""
    assert model.nnx is not None
    nnx = model.nnx.nnx
    state = flatten(optimizer.opt_state)
    tracked = {
        name_of(path[start:])
        for path, leaf in zip(*state[:2], strict=True)
        if getattr(leaf, "shape", None)
        for start in range(len(path))
    }
    held = set()
    for prefix, node in zip(model.nnx.prefixes, model.nnx.nodes, strict=False):
        chosen = flatten(nnx.state(node, optimizer.wrt))
        for path, leaf in zip(*chosen[:2], strict=True):
            # Plain SGD has no state, and a scalar's cannot be told from a step counter.
            if not tracked or not leaf.shape or name_of(path) in tracked:
                held.add(name_of((*prefix, *path)))
    return held
