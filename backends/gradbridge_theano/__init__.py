"""The backends for Theano-PyMC and its successor PyTensor. Loading this module imports neither."""

from __future__ import annotations

from typing import Any

from gradbridge.plugin import Arithmetic, Backend, DenseRequest, hookimpl
from gradbridge_theano import arithmetic, dense
from gradbridge_theano.backend import PyTensorBackend, TheanoBackend
from gradbridge_theano.recognition import library_of


@hookimpl
def gradbridge_backend() -> list[Backend]:
    return [TheanoBackend(), PyTensorBackend()]


@hookimpl
def gradbridge_arithmetic(gradient: Any) -> Arithmetic | None:
    name = library_of(gradient)
    return arithmetic.of_library(name) if name else None


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    return dense.densified(gradient, request)
