"""Every private name of PyTorch that this backend uses.

Those that `_find` looks up may be absent, and `caveats` says what is lost then. The others exist in every
supported version. The differences between versions are here too.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradbridge.plugin import intercept
from gradbridge.toolkit.hooks import Guard, as_from_caller, guarded

Around = Callable[..., Any]


def _find(path: str, root: Any = torch) -> Any:
    for name in path.split("."):
        root = getattr(root, name, None)
    return root


_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor")
_get_unwrapped = _find("_C._functorch.get_unwrapped")
in_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active") or (lambda: False)

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
"""The attributes in which wrappers keep the user's module."""

_LOSSES = {
    "_C._set_grad_enabled": "the line that switches gradients off is not known",
    "_C._functorch.get_unwrapped": "operations under torch.func transforms are not followed",
    "autograd._is_checkpoint_valid": "reentrant checkpoints may fail in the backward pass",
}


def caveats() -> list[str]:
    return [
        f"This PyTorch has no torch.{path}, so {loss}." for path, loss in _LOSSES.items() if not _find(path)
    ]


@contextmanager
def route(owner: Any, name: str, around: Around, *, all_threads: bool = False) -> Iterator[None]:
    """As `intercept`. Each function stays the object by which the compiler and TorchScript know it."""
    function = getattr(owner, name)
    is_python = inspect.isfunction(getattr(function, "__func__", function))
    with intercept(owner, name, around, all_threads=all_threads, aliases=True):
        # Compiled code may call it, in another thread or if it is routed for all, and compiles the original.
        hide_from_compiler(getattr(owner, name), with_callees=not is_python)
        yield


def _optional(owner: Any, name: str, around: Around) -> AbstractContextManager[object]:
    return route(owner, name, around) if hasattr(owner, name) else nullcontext()


def harmless(around: Around, guard: Guard) -> Around:
    """A hook that moves no warning, and whose faults go to `guard`."""
    return as_from_caller(guarded(around, guard))


# Tensors


def unwrapped(tensor: Any) -> Any:
    """The tensor that ordinary autograd sees under the wrappers of vmap and torch.func.grad."""
    while _get_unwrapped and _is_wrapped(tensor):
        tensor = _get_unwrapped(tensor)
    return tensor


def layers_of(tensor: Any) -> list[Any]:
    """A tensor, and what lies under each of its wrappers."""
    layers = [tensor]
    while _get_unwrapped and _is_wrapped(layers[-1]):
        layers.append(_get_unwrapped(layers[-1]))
    return layers


def recorded(tensor: Any) -> Any:
    """The innermost layer that has a gradient. Under torch.func.grad that may be only a wrapper."""
    layers = layers_of(tensor)
    return next((layer for layer in reversed(layers) if layer.requires_grad), layers[-1])


def grad_fn_of(tensor: Any) -> Any:
    """PyTorch refuses to tell for some views that were changed in place, which then have no gradient."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def base_of(tensor: Any) -> Any:
    """The tensor of which this is a differentiable view, or None."""
    return getattr(tensor, "_base", None)


def stored_count(coo: Any) -> int:
    """How many rows a COO tensor stores, repeats included."""
    return int(coo._nnz())


def stored_entries(coo: Any) -> tuple[Any, Any]:
    """The indices and values of a COO tensor that may be uncoalesced."""
    return coo._indices(), coo._values()


def row_shapes(nested: Any) -> list[list[int]]:
    if nested.layout == torch.strided and hasattr(nested, "_nested_tensor_size") and nested.ndim > 1:
        return list(nested._nested_tensor_size().tolist())
    return [list(row.shape) for row in nested.detach().unbind()]


def norms(tensors: list[Any], order: float, **options: Any) -> list[Any]:
    if in_transform():
        return [torch.linalg.vector_norm(tensor, order, **options) for tensor in tensors]
    return list(torch._foreach_norm(tensors, order, **options))


def register_tree_node(kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    torch.utils._pytree.register_pytree_node(kind, flatten, unflatten)


def products(tensors: list[Any], factor: Any) -> list[Any]:
    if in_transform():
        return [tensor * factor for tensor in tensors]
    return list(torch._foreach_mul(tensors, factor))


def is_mutating_operator(func: Any) -> bool:
    return bool(_find("_schema.is_mutable", func))


# Modules


def module_tables(module: Any) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its attributes, parameters, buffers and submodules."""
    attributes = vars(module)
    tables = [attributes]
    for name in ("_parameters", "_buffers", "_modules"):
        if isinstance(table := attributes.get(name), dict):
            tables.append(table)
    return tables


def own_buffers(module: Any) -> Iterable[tuple[str, Any]]:
    """By name. Here and among the parameters, one that is declared and absent is None."""
    buffers: Iterable[tuple[str, Any]] = module._buffers.items()
    return buffers


def own_parameters(module: Any) -> Iterable[tuple[str, Any]]:
    parameters: Iterable[tuple[str, Any]] = module._parameters.items()
    return parameters


def is_initialised(module: Any) -> bool:
    return "_parameters" in vars(module)


def keras_sublayers(layer: Any) -> list[Any]:
    return list(getattr(layer, "_layers", ()))


def submodules(module: Any) -> Any:
    return module._modules


def intercept_module_calls(around: Around) -> AbstractContextManager[object]:
    # Setting __call__ would rewrite a type slot in each of thousands of subclasses.
    return route(torch.nn.Module, "_call_impl", around)


def is_broadcast(function: type) -> bool:
    return function is torch.nn.parallel._functions.Broadcast


def intercept_module_conversion(around: Around) -> AbstractContextManager[object]:
    """Route what `to`, `float` and their like do to each parameter."""
    return _optional(torch.nn.Module, "_apply", around)


# Autograd


def allow_reentrant_checkpoints() -> AbstractContextManager[object]:
    """Let a reentrant checkpoint run its backward pass under `autograd.grad`."""
    return _optional(torch.autograd, "_is_checkpoint_valid", lambda original: True)


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def sequence_number(function: Any = None) -> int:
    """Autograd numbers the nodes of a thread as it makes them. With no node, the number of the next one."""
    return int(torch._C._autograd._get_sequence_nr() if function is None else function._sequence_nr())


def saved_by(function: Any) -> dict[str, Any]:
    """What an autograd node keeps for its backward pass, by argument. It raises as that pass would.

    What a checkpoint or another hook has packed is left out, since unpacking may run the script's code.
    """
    saved = {}
    for name in _saved_names(function.__class__):
        raw = getattr(function, f"_raw_saved_{name}", None)
        if not isinstance(raw, tuple) and getattr(raw, "unpack_hook", None) is None:
            saved[name] = getattr(function, f"_saved_{name}")
    return saved


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_saved_") for name in dir(kind) if name.startswith("_saved_")]


def intercept_hidden_packing(around: Around) -> AbstractContextManager[object]:
    """Route the start of a block of saved-tensor hooks, in the releases where `saved_by` cannot see them."""
    if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        return nullcontext()
    return route(torch.autograd.graph.saved_tensors_hooks, "__enter__", around)


def gradient_stamp(parameter: Any) -> tuple[int, int] | None:
    """It changes whenever `.grad` does, except by way of `.data`."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), gradient._version)


def is_inner_step(frame: FrameType | None) -> bool:
    """From a hook of an optimizer: whether its `step` was called by another's, or by a subclass's."""
    found = 0
    while frame is not None:
        found += (
            frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        )
        frame = frame.f_back
    return found > 1


def scale_of(scaler: Any) -> Any:
    """The tensor by which a GradScaler multiplies, or None before its first use."""
    return getattr(scaler, "_scale", None)


def unscaled_optimizers(scaler: Any) -> set[int]:
    """The identities of those whose gradients a GradScaler has unscaled in this step."""
    return {key for key, state in scaler._per_optimizer_states.items() if state["stage"].name != "READY"}


def intercept_norm_clipping(around: Around) -> AbstractContextManager[object]:
    """Route the second half of `clip_grad_norm_`, under whatever name the script has imported that."""
    return route(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", around)


def is_dry(tensor: Any) -> bool:
    """Whether a tensor has no values: it is on the meta device, or one of the compiler's stand-ins."""
    return bool(tensor.is_meta or type(unwrapped(tensor)).__module__.startswith("torch._subclasses"))


def intercept_functional_gradient(around: Around) -> AbstractContextManager[object]:
    """Route the gradient call of torch.func's transforms, which skips autograd if the loss has no path."""
    return _optional(sys.modules.get("torch._functorch.eager_transforms"), "_autograd_grad", around)


@contextmanager
def intercept_builtin(owner: Any, name: str, around: Around) -> Iterator[None]:
    """As `intercept`, for a function in C++ that TorchScript knows by its identity."""
    operators = torch.jit._builtins._get_builtin_table()
    operator = operators[id(getattr(owner, name))]
    with intercept(owner, name, around):
        key = id(getattr(owner, name))
        is_first = key not in operators
        operators[key] = operator
        try:
            yield
        finally:
            if is_first:
                del operators[key]


def gradient_hooks(tensor: Any) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def has_hooks(tensor: Any) -> bool:
    return bool(gradient_hooks(tensor)) or has_post_accumulate_hooks(tensor)


def has_post_accumulate_hooks(tensor: Any) -> bool:
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def unobserved() -> AbstractContextManager[object]:
    """Hide gradbridge's own tensor operations from function modes and subclasses."""
    context: AbstractContextManager[object] = (_find("_C.DisableTorchFunction") or nullcontext)()
    return context


def outside_transforms() -> AbstractContextManager[object]:
    """Compute on plain tensors while a torch.func transform is running."""
    context: AbstractContextManager[object] = (
        torch._C._DisableFuncTorch() if in_transform() else nullcontext()
    )
    return context


def accelerator() -> Any:
    """The kind of device beside the CPU, or None."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # How PyTorch 2.6 says that there is none.
        return None


# Custom Functions


class Operator(NamedTuple):
    """What `torch.library` has made a Function from."""

    name: str
    backward: Any
    arguments: list[str]
    functions: Sequence[Any]


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the compiler is imported.


def function_of(context: Any) -> Any:
    return type(context)._forward_cls


def operator_behind(function: Any) -> Operator | None:
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    held = inspect.getclosurevars(function.backward).nonlocals
    takes_lists = "orig_backward" in held
    if takes_lists:
        held = inspect.getclosurevars(held["orig_backward"]).nonlocals
    info, op = held["info"], held["op"]
    names = [] if takes_lists else [argument.name for argument in op._schema.arguments]
    functions = [info._backward_fn, info._setup_context_fn, getattr(info, "_init_fn", None)]
    return Operator(op._opname, info._backward_fn, names, functions)


# Function modes


def has_mode(mode: Any) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def set_mode(mode: Any, active: bool) -> None:
    """Add or remove a mode beneath the user's own, whose `with` blocks may begin and end at any time."""
    stack = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()]
    stack = [other for other in reversed(stack) if other is not mode]
    if active:
        # The mode of set_default_device insists on being the lowest. `with torch.device()` pops the highest.
        default_device = getattr(_find("_GLOBAL_DEVICE_CONTEXT"), "device_context", None)
        stack.insert(int(bool(stack) and stack[0] is default_device), mode)
    for each in stack:
        torch.overrides._push_mode(each)


# torch.compile


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_operator_wrapper(function: Any) -> bool:
    """Whether PyTorch compiles this itself, to find the tensors that a branch or a score function reads."""
    return str(getattr(function, "__module__", "")).startswith(
        ("torch._higher_order_ops", "torch.nn.attention")
    )


def intercept_compiler_switch(around: Around) -> AbstractContextManager[object]:
    """Route the call with which a compiled callable switches the compiler on, and back as it returns.

    Its argument is None when the compiler goes off.
    """
    # Not `route`, whose frame would pass for that of the compiled callable.
    return intercept(sys.modules["torch._dynamo.eval_frame"], "_maybe_set_eval_frame", around)


def compiled_call_frame() -> FrameType | None:
    """From inside that switch, the frame of the compiled callable. None if a disabled one is switching."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch._dynamo.eval_frame":
        frame = frame.f_back
    return frame if frame is not None and "callback" in frame.f_code.co_freevars else None


def reload_compiler_rules() -> None:
    """The compiler knows PyTorch's functions by identity, from a table that it fills once, patched or not."""
    if rules := _find("get_torch_obj_rule_map", sys.modules.get("torch._dynamo.trace_rules")):
        rules.cache_clear()
        rules()


def intercept_graph_capture(around: Around) -> AbstractContextManager[object]:
    """Route the compiler's reading of a function, which a strict export starts without that switch."""
    return _optional(sys.modules.get("torch._dynamo.convert_frame"), "compile_frame", around)


switch_compiler: Callable[[Any], Any] = _find("_C._dynamo.eval_frame.set_eval_frame")
"""Sets this thread's compiler, None for off, and returns the earlier one."""


def beyond_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """A hook of ours that may be called from compiled code, and must not be compiled itself."""
    switch_compiler(switch_compiler(None))  # Should the switch be gone, fail before any patch is on.

    def run(*args: Any, **kwargs: Any) -> Any:
        compiler = switch_compiler(None)
        try:
            return function(*args, **kwargs)
        finally:
            switch_compiler(compiler)

    hide_from_compiler(run)
    return run


def hide_from_compiler(function: Any, *, with_callees: bool = True) -> None:
    """Keep the compiler out of a function of ours. PyTorch 2.6 still compiles what that calls."""
    frames = _find("_C._dynamo.eval_frame")
    if _find("set_code_exec_strategy", frames) and _find("_FrameExecStrategy", frames):
        skip = frames._FrameAction.SKIP
        strategy = frames._FrameExecStrategy(skip, skip if with_callees else frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif _find("skip_code", frames):
        frames.skip_code(function.__code__)


# Distributed


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def ddp_inputs(wrapper: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments on the device to which DDP would move them."""
    if not wrapper.device_ids:
        return args, kwargs
    device = torch.device(wrapper.device_type, wrapper.device_ids[0])
    moved, moved_kwargs = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return moved[0], moved_kwargs[0]


def is_fsdp(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _fsdp_class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"torch.distributed.fsdp._fully_shard.{module}"), name, None)


def _fsdp_groups(module: Any) -> list[Any]:
    if not is_fsdp(module):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # Older releases have one group or none.
    return list(filter(None, [state._fsdp_param_group]) if groups is None else groups)


def sharded_parameters(modules: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each parameter that FSDP2 shards, with the whole copy that the forward pass reads, if it exists yet."""
    for module in modules:
        for group in _fsdp_groups(module):
            for held in group.fsdp_params:
                yield held.sharded_param, getattr(held, "_unsharded_param", None)


@contextmanager
def fsdp_gathered(modules: list[Any]) -> Iterator[None]:
    """Gather the parameters of FSDP2 modules, outermost first, and keep FSDP2 from communicating after."""
    group, state = _fsdp_class("_fsdp_param_group", "FSDPParamGroup"), _fsdp_class("_fsdp_state", "FSDPState")
    with ExitStack() as stack:
        for module in modules:
            module._get_fsdp_state()._lazy_init()
            stack.callback(module.reshard)
            module.unshard()
        stack.enter_context(intercept(group, "pre_forward", lambda _, self, module, *inputs: inputs))
        stack.enter_context(intercept(group, "post_forward", lambda _, self, module, args, output: output))
        stack.enter_context(intercept(state, "_register_pre_backward_hook", lambda _, self, output: output))
        try:
            yield
        except BaseException:
            roots = [module for module in modules if module._get_fsdp_state()._is_root]
            for root in filter(lambda module: hasattr(module, "reset_iter_state"), roots):
                root.reset_iter_state()
            raise
