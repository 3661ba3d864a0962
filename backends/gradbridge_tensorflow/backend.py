"""The backend's face. TensorFlow is imported only once the user has passed one of its values."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

import gradbridge_keras
from gradbridge.plugin import Backend, Differentiation, Example, Experiment, Monitor, Problem, is_instance

HIDDEN_PACKAGES = ("tensorflow", "keras", "tf_keras", "numpy", "gradbridge_tensorflow", "gradbridge_keras")
"""Their frames are never the place of a fault."""

HINTS = {
    "stop_gradient": "remove tf.stop_gradient, or apply it only to the branch that should stay fixed.",
    "non_differentiable": (
        "pass the logits or probabilities on, or use soft + tf.stop_gradient(hard - soft) as a "
        "straight-through estimator."
    ),
    "left_framework": "write this step with TensorFlow operations, or wrap it in tf.custom_gradient.",
    "state_write": (
        "use the computed tensor itself. To fill a table in a loop, use a tf.TensorArray or "
        "tf.tensor_scatter_nd_update in place of a Variable."
    ),
    "not_recorded": "move this computation inside the `with tf.GradientTape()` block.",
    "no_gradient_rule": "express it with differentiable operations, or wrap it in tf.custom_gradient.",
    "not_trainable": "set trainable to True if they should learn, and then compile a Keras model again.",
    "integer_dtype": "create them from floats, as tf.Variable(2.0), if they should learn.",
    "not_in_optimizer": (
        "add them to the variables given to tape.gradient and the optimizer, or set trainable to False."
    ),
    "rank_mismatch": "use these parameters on every replica, if need be with a weight of zero.",
}


def is_tensor_like(value: Any) -> bool:
    """Whether it is one of the forms that a TensorFlow gradient or variable takes."""
    forms = ("Tensor", "IndexedSlices", "RaggedTensor", "SparseTensor", "Variable")
    return is_instance(value, "tensorflow", *forms, "distribute.DistributedValues")


class TensorFlowBackend(Backend):
    name = "tensorflow"
    modules = ("tensorflow", "keras", "tf_keras")
    distributions = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-intel", "tf-nightly")
    oldest = MappingProxyType({"tensorflow": "2.15"})
    hints = MappingProxyType(HINTS)

    def owns(self, value: Any) -> bool:
        if engine := gradbridge_keras.engine_of(value):
            return engine == "tensorflow"
        return is_tensor_like(value) or is_instance(value, "tensorflow", "Module")

    def experiment(self, problem: Problem) -> AbstractContextManager[Experiment]:
        from gradbridge_tensorflow.experiments import opened

        return opened(problem)

    def differentiate(self, problem: Problem) -> Differentiation:
        from gradbridge_tensorflow.training import differentiate

        return differentiate(problem)

    def watch(self, module: str, monitor: Monitor) -> AbstractContextManager[object]:
        from gradbridge_tensorflow.watching import watch

        return watch(module, monitor)

    def examples(self) -> Mapping[str, Example]:
        from gradbridge_tensorflow.examples import EXAMPLES

        return EXAMPLES

    def variables(self, model: Any) -> Mapping[str, Any] | None:
        from gradbridge_tensorflow import variables

        return variables.trainable(model) if variables.is_model(model) else None

    def all_variables(self, model: Any) -> Mapping[str, Any] | None:
        from gradbridge_tensorflow import variables

        return variables.named(model) if variables.is_model(model) else None

    def is_variable(self, value: Any) -> bool:
        return gradbridge_keras.is_variable(value) or is_instance(value, "tensorflow", "Variable")

    def zeros_like(self, value: Any) -> Any:
        from gradbridge_tensorflow.dense import zeros_like

        return zeros_like(value)

    def to_numpy(self, dense: Any) -> Any:
        from gradbridge_tensorflow.dense import to_numpy

        return to_numpy(dense)

    def ragged_mask(self, ragged: Any) -> Any:
        from gradbridge_tensorflow.ragged import mask_of

        return mask_of(ragged)

    def to_ragged(self, dense: Any, like: Any) -> Any:
        from gradbridge_tensorflow.ragged import unpadded

        return unpadded(dense, like)
