"""A gradbridge backend for HIPS autograd. Loading it imports no autograd."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gradbridge.plugin import (
    Backend,
    DenseRequest,
    Experiment,
    Monitor,
    Problem,
    hookimpl,
    is_instance,
    leaves,
)


class AutogradBackend(Backend):
    name = "autograd"
    modules = ("autograd",)

    def owns(self, value: Any) -> bool:
        return False  # Its parameters are plain NumPy arrays, which belong to nobody.

    def accepts(self, problem: Problem) -> bool:
        values = (leaf for _, leaf in leaves(problem.params))
        plain = (
            isinstance(leaf, float) or is_instance(leaf, "numpy", "ndarray", "generic") for leaf in values
        )
        return "autograd" in sys.modules and all(plain)

    def experiment(self, problem: Problem) -> AbstractContextManager[Experiment]:
        from gradbridge_autograd.experiment import AutogradExperiment

        return nullcontext(AutogradExperiment(problem))  # A pure function has no state to restore.

    def watch(self, module: str, monitor: Monitor) -> AbstractContextManager[object]:
        from gradbridge_autograd.watching import Hooks

        return Hooks(monitor).installed()


@hookimpl
def gradbridge_backend() -> Backend:
    return AutogradBackend()


@hookimpl
def gradbridge_densify(gradient: Any, request: DenseRequest) -> Any:
    if not is_instance(gradient, "autograd.extend", "SparseObject"):
        return None
    request.reserve(gradient.vs.shape, gradient.vs.dtype.itemsize)
    return gradient.mut_add(gradient.vs.zeros())
