"""Finding the user's `autograd.Function`s and `torch.library` rules, and calling each alone."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd.function import BackwardCFunction

from gradbridge.plugin import (
    Application,
    CustomRule,
    Location,
    UnverifiableError,
    Verifier,
    intercept,
    swallowed,
    users_definition,
)
from gradbridge.toolkit.hooks import as_from_caller
from gradbridge_torch import internals
from gradbridge_torch.internals import dynamo, routing
from gradbridge_torch.state import SavedState, copy_memory
from gradbridge_torch.tracing.history import leaves_behind
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.tracing.values import storage_of, tensors_in

Original = Callable[..., Any]
MAX_SIGHTINGS = 500
"""A Function that has been applied this often is left alone."""
_COMPILED = "Hand-written rules inside compiled code are neither counted nor verified. With --eager they are."


def listening(
    verifier: Verifier, is_compiled: Callable[[], bool] = lambda: False
) -> AbstractContextManager[object]:
    """Hooks the context that each application makes, since `apply` may have been bound to a name already.

    `is_compiled` tells whether compiled code is running, whose compiler must not meet a hook.
    """
    hook = dynamo.beyond_compiler(_Listener(verifier, is_compiled).new_context)
    return routing.route(BackwardCFunction, "__init__", hook, all_threads=True)


class _Listener:
    def __init__(self, verifier: Verifier, is_compiled: Callable[[], bool]) -> None:
        self._verifier, self._is_compiled = verifier, is_compiled
        self._sightings: Counter[str] = Counter()

    def new_context(self, original: Original, context: Any, /, *args: Any, **kwargs: Any) -> None:
        original(context, *args, **kwargs)
        if self._sightings[name := type(context).__name__] < MAX_SIGHTINGS and torch.is_grad_enabled():
            self._sightings[name] += 1
            with swallowed("looking at a custom Function"):
                self._await_forward(context)

    def _await_forward(self, context: Any) -> None:
        function = internals.function_of(context)
        if function.__name__ == "CompiledFunction" or self._is_compiled():
            if any(map(_definition, torch.autograd.Function.__subclasses__())):
                self._verifier.overlooked(_COMPILED)
        elif (_definition(function) or _is_keras(function)) and not torch.compiler.is_compiling():
            patch = ExitStack()

            def forward(original: Original, /, *args: Any) -> Any:
                patch.close()
                with swallowed("noting a custom Function's inputs"), internals.unobserved():
                    self._applied(context, function, args[1:] if args and args[0] is context else args)
                return original(*args)

            patch.enter_context(intercept(function, "forward", as_from_caller(forward)))

    def _applied(self, context: Any, function: Any, args: Sequence[Any]) -> None:
        name, location = _definition(function) or (args[0].__name__, users_definition(args[0], LOCATOR))
        live = [index for index, is_needed in enumerate(context.needs_input_grad) if is_needed]
        names = _argument_names(function, args)
        rule = CustomRule(name, location, LOCATOR.here(), tuple(names[index] for index in live))
        if location is None or not self._verifier.wants(rule):
            return
        application = None
        if self._verifier.enabled:
            copies = [arg.detach().clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
            application = partial(_Application, function, copies, live)
        context.register_prehook(lambda _: self._verifier.offer(rule, application))


def _backward_of(function: Any) -> Any:
    operator = internals.operator_behind(function)
    if operator is not None:
        return operator.backward
    return function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp


def _definition(function: Any) -> tuple[str, Location] | None:
    location, operator = (
        users_definition(_backward_of(function), LOCATOR),
        internals.operator_behind(function),
    )
    return (operator.name if operator else function.__name__, location) if location else None


def _is_keras(function: Any) -> bool:
    """`keras.ops.custom_gradient` hands the user's function to one Function that serves for all."""
    return bool(function.__name__ == "CustomGradientFunction" and function.__module__.startswith("keras."))


def _argument_names(function: Any, args: Sequence[Any]) -> list[str]:
    if operator := internals.operator_behind(function):
        names = operator.arguments
    else:
        own = inspect.signature(args[0] if _is_keras(function) else function.forward).parameters.values()
        names = [p.name for p in own if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        if _is_keras(function):
            names.insert(0, "function")
        elif function.setup_context is torch.autograd.Function.setup_context:
            del names[:1]  # The context.
    return [*names, *(f"argument {index + 1}" for index in range(len(names), len(args)))]


class _Application(Application):
    def __init__(self, function: Any, args: list[Any], live: Sequence[int]) -> None:
        self._function, self._args, self._live = function, args, live
        tensors = [args[index] for index in live]
        if any(type(t) is not torch.Tensor or t.layout != torch.strided or t.is_nested for t in tensors):
            raise UnverifiableError("an input is sparse, nested or of a subclass of Tensor")
        self.is_half = any(map(_is_half, tensors))
        self.values = [(t.float() if _is_half(t) else t).numpy(force=True) for t in tensors]
        operator = internals.operator_behind(function)
        self.holders = [function, *(operator.functions if operator else ()), *args]
        self._others: dict[bool, list[Any]] = {}
        """By precision. They are kept between calls, so that a rule which stores state in one shows that."""

    def forward(self, values: Sequence[Any]) -> list[Any]:
        return [result.numpy(force=True) for result in self._apply(values)[1]]

    def backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        leaves, results = self._apply(values)
        sent = [torch.tensor(each, device=r.device) for each, r in zip(upstream, results, strict=True)]
        gradients = torch.autograd.grad(results, leaves, sent, allow_unused=True)
        return [None if each is None else each.to_dense().numpy(force=True) for each in gradients]

    def _apply(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        leaves = [
            torch.tensor(value, device=self._args[index].device, requires_grad=True)
            for index, value in zip(self._live, values, strict=True)
        ]
        is_double = [leaf.dtype for leaf in leaves] != [
            _widened(self._args[i], False).dtype for i in self._live
        ]
        if is_double not in self._others:
            self._others[is_double] = [_widened(arg, is_double) for arg in self._args]
        args = list(self._others[is_double])
        for index, leaf in zip(self._live, leaves, strict=True):
            args[index] = leaf.clone()  # It may be changed in place.
        result = super(torch.autograd.Function, self._function).apply(*args)  # type: ignore[misc]
        results = [tensor for tensor in tensors_in([result]) if tensor.requires_grad]
        if any(map(_is_half, results)):
            raise UnverifiableError.half_precision()
        return leaves, results

    @contextmanager
    def isolated(self) -> Iterator[None]:
        tensors = [self._args[index] for index in self._live]
        guard = _Guard(SavedState((), tensors))
        with ExitStack() as stack:
            stack.callback(guard.restore)
            stack.callback(dynamo.switch_compiler, dynamo.switch_compiler(None))
            stack.enter_context(internals.outside_transforms())
            stack.enter_context(internals.unobserved())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autocast(tensors[0].device.type, enabled=False))
            stack.enter_context(_full_precision())
            stack.enter_context(intercept(torch.autograd, "backward", guard.inner_backward))
            stack.enter_context(guard)
            yield


@contextmanager
def _full_precision() -> Iterator[None]:
    """No float32 operand is rounded to TF32 or bfloat16.

    PyTorch has two sets of switches for that. Reading the older raises while the newer contradicts it.
    A newer switch follows its parent until it is set. Those of cuDNN start in a state, "TF32 unless a parent
    says otherwise", to which nothing can set them back, so they are switched through their parent.
    """
    backends: Any = torch.backends
    cuda, cudnn, mkldnn = backends.cuda, backends.cudnn, backends.mkldnn
    has_newer = hasattr(backends, "fp32_precision")

    def change(switch: Any, name: str, value: object) -> None:
        if (before := getattr(switch, name)) != value:
            setattr(switch, name, value)
            stack.callback(setattr, switch, name, before)

    with ExitStack() as stack:
        if has_newer:  # Parents come first, so that each switch shows its own value and no inherited one.
            stack.enter_context(backends.flags(fp32_precision="none"))
            for switch in (cudnn, mkldnn, mkldnn.conv, mkldnn.rnn):
                change(switch, "fp32_precision", "none")
            for switch in (cuda.matmul, mkldnn.matmul):  # The older switch below writes to both.
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "none"
            stack.enter_context(backends.flags(fp32_precision="ieee"))
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            stack.callback(torch.set_float32_matmul_precision, precision)
        try:
            change(cudnn, "allow_tf32", False)
        except RuntimeError:  # The two sets disagree now. A rule that reads the older must not raise.
            older = inspect.getattr_static(cudnn, "allow_tf32")
            stack.enter_context(intercept(older, "getter", lambda original: False, all_threads=True))
        for switch in (cudnn.conv, cudnn.rnn) if has_newer else ():
            change(switch, "fp32_precision", "ieee")
        yield


def _is_half(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.element_size() < 4)


def _widened(value: Any, to_double: bool) -> Any:
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()):
        return value
    return value.to(torch.promote_types(value.dtype, torch.float64 if to_double else torch.float32))


class _Guard(internals.DispatchMode):
    """Copies each older tensor that the rule touches. Not every write, BatchNorm's for one, is declared."""

    def __init__(self, generators: SavedState) -> None:
        super().__init__()
        self._generators = generators
        self._seen: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._saved: dict[int, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise UnverifiableError("it communicates with other ranks")
        if kwargs.get("generator") is not None:
            self._generators.save_generator(kwargs["generator"])
        if func is not torch.ops.aten.lift_fresh.default:
            for storage in self._unseen([*args, *kwargs.values()]):
                self._saved[id(storage)] = storage, storage.clone()
        result = func(*args, **kwargs)
        self._unseen([result])
        return result

    def inner_backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        for leaf in leaves_behind(tensors_in([tensors])):
            if isinstance(leaf, torch.nn.Parameter) or id(storage_of(leaf)) in self._saved:
                raise UnverifiableError("it runs a backward pass of its own through the model's parameters")
        original(tensors, *args, **kwargs)

    def restore(self) -> None:
        self._generators.restore()
        for storage, saved in self._saved.values():
            if not torch.equal(_bytes(storage), _bytes(saved)):  # Some memory is read-only.
                copy_memory(storage, saved)

    def _unseen(self, values: Sequence[Any]) -> list[Any]:
        storages = {id(s): s for s in map(storage_of, tensors_in(values)) if s is not None}
        new = {key: storage for key, storage in storages.items() if key not in self._seen}
        self._seen.update(new)
        return list(new.values())


def _bytes(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
