"""The backends for Theano-PyMC and its successor PyTensor. Loading this module imports neither."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Backend, DenseRequest, hookimpl
from gradbridge_theano import dense
from gradbridge_theano.backend import PyTensorBackend, TheanoBackend


@hookimpl
def gradbridge_backend() -> list[Backend]:
    return [TheanoBackend(), PyTensorBackend()]


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    return dense.densified(gradient, request)
