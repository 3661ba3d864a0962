"""The TensorFlow backend of gradbridge. Importing it does not import TensorFlow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradbridge.plugin import Arithmetic, Backend, DenseRequest, hookimpl
from gradbridge_keras.parameters import is_variable_on
from gradbridge_tensorflow.backend import TensorFlowBackend
from gradbridge_tensorflow.recognition import is_tensor_like

__all__ = ["map_rows"]


@hookimpl
def gradbridge_backend() -> Backend:
    return TensorFlowBackend()


@hookimpl
def gradbridge_arithmetic(gradient: Any) -> Arithmetic | None:
    if not (is_tensor_like(gradient) or is_variable_on("tensorflow", gradient)):
        return None
    from gradbridge_tensorflow.arithmetic import ARITHMETIC

    return ARITHMETIC


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    if not is_tensor_like(gradient):
        return None
    from gradbridge_tensorflow.dense import densify

    return densify(gradient, request)


def map_rows(fn: Callable[[Any], Any], ragged: Any) -> Any:
    """Apply `fn` to each row of a ragged batch, as `tf.vectorized_map` would, but with a working gradient.

    `fn` returns a tensor, a ragged tensor or a nesting of them. Results whose shape is the same for every row
    are stacked into a tensor, and the others into a ragged tensor.
    """
    from gradbridge_tensorflow import ragged as rows

    return rows.map_rows(fn, ragged)


# AutoGraph calls a function with this attribute as it is, as after tf.autograph.experimental.do_not_convert.
vars(map_rows)["autograph_info__"] = None
