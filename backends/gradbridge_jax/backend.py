"""The backend's entry points. Each imports JAX only when it has work to do."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

from gradbridge.plugin import Backend, Differentiation, Example, Experiment, Locator, Monitor, Problem, leaves
from gradbridge_jax import recognition
from gradbridge_keras.definitions import placed_definitions

_HINTS = {
    "stop_gradient": "remove jax.lax.stop_gradient, or apply it only to the branch that should stay fixed.",
    "non_differentiable": (
        "pass the continuous values on, use jax.nn.softmax or jax.nn.sigmoid, or go straight through: "
        "soft + jax.lax.stop_gradient(hard - soft)."
    ),
    "left_framework": "use jax.numpy for this step, or wrap it in jax.pure_callback with a jax.custom_vjp.",
    "no_gradient_rule": "express it with differentiable operations, or give it a jax.custom_vjp.",
    "never_read": (
        "compute from the function's own first argument, inside the function. JAX does not differentiate "
        "a model or a result that the function closes over."
    ),
    "backward": (
        "keep its input off the singular point: add a small epsilon, or put a jnp.where on the input as "
        "well as on the result."
    ),
    "backward_failed": "check that the custom rule returns one cotangent for each input, in its shape.",
    "not_in_optimizer": "create the optimizer after the model is complete, and check its wrt= filter.",
}


class JaxBackend(Backend):
    name = "jax"
    modules = ("jax", "keras", "optax", "flax.nnx")
    oldest = MappingProxyType({"jax": "0.10"})
    hints = MappingProxyType(_HINTS)

    def owns(self, value: Any) -> bool:
        return recognition.belongs_to_jax(value)

    def accepts(self, problem: Problem) -> bool:
        numbers = (recognition.is_host_number(leaf) for _, leaf in leaves(problem.params))
        return "jax" in sys.modules and callable(problem.loss) and any(numbers)

    def experiment(self, problem: Problem) -> AbstractContextManager[Experiment]:
        from gradbridge_jax.experiment import experiment_on

        return experiment_on(problem)

    def differentiate(self, problem: Problem) -> Differentiation:
        from gradbridge_jax.training import differentiate

        return differentiate(problem)

    def watch(self, module: str, monitor: Monitor) -> AbstractContextManager[object]:
        if module == "keras":
            return placed_definitions("jax", Locator("gradbridge_jax", "gradbridge_keras", "keras"))
        from gradbridge_jax.watching import watch

        return watch(module, monitor)

    def examples(self) -> Mapping[str, Example]:
        from gradbridge_jax.examples import EXAMPLES

        return EXAMPLES

    def variables(self, model: Any) -> Mapping[str, Any] | None:
        from gradbridge_jax.models import variables_of

        return variables_of(model, with_frozen=False)

    def all_variables(self, model: Any) -> Mapping[str, Any] | None:
        from gradbridge_jax.models import variables_of

        return variables_of(model, with_frozen=True)

    def is_variable(self, value: Any) -> bool:
        return recognition.is_keras(value)

    def zeros_like(self, value: Any) -> Any:
        from gradbridge_jax.dense import zeros_like

        return zeros_like(value)

    def to_numpy(self, dense: Any) -> Any:
        return dense if recognition.is_custom_node(dense) else super().to_numpy(dense)
