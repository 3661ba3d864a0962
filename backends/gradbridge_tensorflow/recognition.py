"""Telling TensorFlow's values and frames from others, without importing it."""

from __future__ import annotations

from typing import Any

import gradbridge_keras
from gradbridge.plugin import is_instance

HIDDEN_PACKAGES = ("tensorflow", "numpy", "gradbridge_tensorflow", *gradbridge_keras.HIDDEN_PACKAGES)
"""The packages whose frames are never the place of a fault."""


def is_tensor_like(value: Any) -> bool:
    """Whether it is one of the forms that a TensorFlow gradient or variable takes."""
    forms = ("Tensor", "IndexedSlices", "RaggedTensor", "SparseTensor", "Variable")
    return is_instance(value, "tensorflow", *forms, "distribute.DistributedValues")
