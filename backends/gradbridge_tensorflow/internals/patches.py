"""The patches of TensorFlow's private API.

A patch whose target has gone is left out, and `caveats` then says what that costs.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from gradbridge.plugin import intercept, log_fallback
from gradbridge.toolkit.hooks import Guard, guarded
from gradbridge_tensorflow.internals import EagerTensor

_FUNCTIONS = "eager.polymorphic_function"
# A variable that is created while tracing is no ResourceVariable, which has these methods of its own.
ASSIGNMENTS = {
    f"{kind}.{method} calls": f"ops.resource_variable_ops:{kind}.{method}"
    for kind in ("ResourceVariable", "UninitializedVariable")
    for method in ("assign", "assign_add", "assign_sub")
}
_TARGETS = {
    "fast operations": "pywrap_tfe:TFE_Py_FastPathExecute",
    "slow operations": "pywrap_tfe:TFE_Py_Execute",
    "custom operations": "eager.record:record_operation",
    "taped operations": "eager.execute:record_gradient",
    "custom gradients": "ops.custom_gradient:_eager_mode_decorator",
    "symbolic custom gradients": "ops.custom_gradient:_graph_mode_decorator",
    "gradient rules": "framework.registry:Registry.lookup",
    "zero gradients": "ops.default_gradient:zeros_like",
    "symbolic gradients": "ops.gradients_util:_GradientsHelper",
    "tape starts": "eager.backprop:GradientTape._push_tape",
    "tape stops": "eager.backprop:GradientTape._pop_tape",
    "tape watches": "eager.backprop:GradientTape.watch",
    "tape gradients": "eager.backprop:GradientTape.gradient",
    "jacobians": "eager.backprop:GradientTape.jacobian",
    "batch jacobians": "eager.backprop:GradientTape.batch_jacobian",
    "forward derivatives": "eager.forwardprop:ForwardAccumulator.jvp",
    **ASSIGNMENTS,
    "function calls": f"{_FUNCTIONS}.polymorphic_function:Function.__call__",
    "graph calls": f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat",
    "conversions to NumPy": "framework.ops:_EagerTensorBase._numpy",
    "DLPack exports": "pywrap_tfe:TFE_ToDlpackCapsule",
    "numpy_function calls": "ops.script_ops:py_func_common",
    "py_function results": "ops.script_ops:EagerFunc._convert",
    "random seeds": "framework.random_seed:get_seed",
    "uniform draws": "ops.gen_random_ops:random_uniform",
    "integer draws": "ops.gen_random_ops:random_uniform_int",
    "normal draws": "ops.gen_random_ops:random_standard_normal",
    "truncated draws": "ops.gen_random_ops:truncated_normal",
    "new variables": "ops.resource_variable_ops:BaseResourceVariable.__init__",
    "session runs": "client.session:BaseSession.run",
}
_missing: set[str] = set()
_lock = threading.Lock()
_additions: dict[str, int] = {}

GRADIENT_OPTIONS = ("grad_ys", "name", "colocate", "gate", "aggregation", "stop_gradients")
"""The positional arguments of "symbolic gradients" after the targets and the sources."""


def hook(
    what: str, around: Callable[..., Any], guard: Guard | None = None, *, all_threads: bool = False
) -> AbstractContextManager[object]:
    """Intercept one of `_TARGETS`. A watch gives its `guard`."""
    module, _, path = _TARGETS[what].partition(":")
    *parents, name = path.split(".")
    try:
        owner: Any = importlib.import_module(f"tensorflow.python.{module}")
        for parent in parents:
            owner = getattr(owner, parent)
        getattr(owner, name)
    except (ImportError, AttributeError):
        log_fallback(f"{what} are not hooked")
        _missing.add(what)
        return nullcontext()
    return intercept(owner, name, guarded(around, guard) if guard else around, all_threads=all_threads)


def caveats() -> list[str]:
    if not _missing:
        return []
    unseen = ", ".join(sorted(_missing))
    return [f"TensorFlow {tf.__version__} hides {unseen} from gradbridge, so some causes may be missed."]


@contextmanager
def tensor_protocol(name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Give eager tensors a method that they lack. Blocks may overlap if they all pass the same one."""
    owner = EagerTensor.__base__
    with _lock:
        if _additions.get(name) or not hasattr(owner, name):
            _additions[name] = _additions.get(name, 0) + 1
            setattr(owner, name, method)
    try:
        yield
    finally:
        with _lock:
            if _additions.get(name):
                _additions[name] -= 1
                if not _additions[name]:
                    delattr(owner, name)
