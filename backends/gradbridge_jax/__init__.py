"""The JAX backend: pytrees, Flax, Equinox and Keras 3 on JAX. Loading it imports no framework."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Arithmetic, Backend, DenseRequest, hookimpl, is_instance
from gradbridge_jax import recognition
from gradbridge_jax.backend import JaxBackend
from gradbridge_keras.parameters import is_variable_on


@hookimpl
def gradbridge_backend() -> Backend:
    return JaxBackend()


@hookimpl
def gradbridge_arithmetic(gradient: Any) -> Arithmetic | None:
    if not (
        recognition.is_array(gradient)
        or is_instance(gradient, "jax.experimental.sparse", "BCOO", "BCSR")
        or is_variable_on("jax", gradient)
    ):
        return None
    from gradbridge_jax.arithmetic import ARITHMETIC

    return ARITHMETIC


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    if recognition.is_array(gradient):
        return gradient
    if recognition.is_float0(gradient) or recognition.is_custom_node(gradient):
        from gradbridge_jax.dense import densify

        return densify(gradient, request)
    return None
