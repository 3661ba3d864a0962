"""The trace of a script's first steps. It spans gradient calls, as a GAN's generated batch does."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradbridge import GraphTooLargeError
from gradbridge.plugin import Location, Monitor, ancestors, intercept
from gradbridge_torch import internals
from gradbridge_torch.inventory import Inventory
from gradbridge_torch.tracing.boundaries import Attachment
from gradbridge_torch.tracing.places import Places
from gradbridge_torch.tracing.probe import Probe
from gradbridge_torch.tracing.recorder import Recorder
from gradbridge_torch.tracing.tracer import Tracer
from gradbridge_torch.watching.excerpt import Excerpt

# A script may run a model for hours before its first gradient call. The trace then starts afresh.
MAX_NODES = 500_000
# Beyond this, work on data outside any module is taken for preprocessing, and is not followed.
MAX_DATA_NODES = 20_000
_COMPILED = "Part of the forward pass is compiled, and a watch does not look into compiled code."
_RESTARTED = "The forward pass is too long for a watch to trace whole."
_FUSED_FOR_INFERENCE = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)


class ScriptTracer(Tracer):
    _step_start: int
    _first_call: int | None
    """The node at which this step first called a module."""
    _early_escapes: set[Location | None] | None

    def __init__(self, monitor: Monitor, module_called: Callable[[Any, bool], None]) -> None:
        # Modules have no names before the first gradient call, so their identities stand in.
        super().__init__(Places(lambda module: str(id(module))))
        self._monitor, self._module_called = monitor, module_called
        self._process = os.getpid()
        self._pauses = 0
        self._attachment: Attachment | None = None
        self._restart()

    @property
    def paused(self) -> bool:
        return bool(
            self._pauses
            or self._monitor.paused
            or torch.compiler.is_compiling()
            or torch.jit.is_tracing()
            or os.getpid() != self._process
        )

    @contextmanager
    def pause(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def attach(self) -> None:
        if self._attachment is not None:
            return
        self._attachment = Attachment(self)
        self._attachment.attach()
        patches = self._attachment.patches
        # Copying, moving and saving a model read every parameter, and are no part of a forward pass.
        patches.enter_context(internals.intercept_module_conversion(self._untraced))
        patches.enter_context(intercept(torch.nn.Module, "state_dict", self._untraced))
        patches.enter_context(intercept(torch.nn.Module, "load_state_dict", self._untraced))
        patches.enter_context(intercept(torch.nn.Parameter, "__deepcopy__", self._untraced))
        patches.enter_context(intercept(torch.utils, "swap_tensors", self._swap))

    def detach(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.detach()

    def leave_to_compiler(self) -> None:
        """A function mode or a patched module call would change what gets compiled."""
        self.recorder.graph.blind = _COMPILED
        self.detach()

    def failed(self, error: Exception) -> None:
        if isinstance(error, GraphTooLargeError):
            self._restart()
            self.recorder.graph.blind = _RESTARTED
            return
        with self._monitor.guard():
            raise error

    def follows_data(self) -> bool:
        return bool(self.places.inside) or len(self.recorder.graph) - self._step_start < MAX_DATA_NODES

    def entering(self, module: Any) -> None:
        with self.pause():
            self.safely(self._module_called, module, not self.places.inside)
        if self._first_call is None and torch.is_grad_enabled():
            self._first_call = len(self.recorder.graph)

    def must_not_enter(self, module: Any) -> bool:
        """PyTorch takes another route through these, with other rounding, when any function mode is on."""
        if not isinstance(module, _FUSED_FOR_INFERENCE) or module.training:
            return False
        return not torch.is_grad_enabled() or not any(p.requires_grad for p in module.parameters())

    def ends(self, roots: Sequence[Any]) -> dict[str, int]:
        """The graph's terms for the tensors that a gradient call starts from."""
        sources = [self.sources([root]) for root in roots]
        nodes = [found[0].node if found else self.recorder.graph.add("constant") for found in sources]
        return (
            {"total": nodes[0]} if len(nodes) == 1 else {f"output {i}": node for i, node in enumerate(nodes)}
        )

    def step_nodes(self, ends: Sequence[int]) -> tuple[set[int], list[int]]:
        """The nodes of this step's forward pass, and its escapes. Set-up and logging lie before it."""
        graph = self.recorder.graph
        needed = ancestors(ends, graph.sources)
        leaves = {node for _, node in self.recorder.values.leaves.values()}
        computed = (
            node for node in needed if node >= self._step_start and not leaves.isdisjoint(graph.inputs[node])
        )
        start = min(computed, default=len(graph))
        start = start if self._first_call is None else min(start, self._first_call)
        escapes = graph.escapes[bisect_left(graph.escapes, self._step_start) :]
        # A value may leave before the first operation. Logging does too, but not in the very first step.
        if self._early_escapes is None:
            self._early_escapes = {graph.locations[node] for node in escapes}
        escapes = [node for node in escapes if node >= start or graph.locations[node] in self._early_escapes]
        return ancestors([*needed, *escapes, *range(start, len(graph))], graph.sources), escapes

    def leaves_among(self, nodes: set[int]) -> list[Any]:
        leaves = [held() for held, node in self.recorder.values.leaves.values() if node in nodes]
        return [leaf for leaf in leaves if leaf is not None]

    def excerpt(self, nodes: set[int], escapes: list[int], inventory: Inventory) -> Excerpt:
        return Excerpt(self.recorder.graph, nodes, escapes, self.relocator(inventory))

    def relocator(self, inventory: Inventory) -> Callable[[Location | None], Location | None]:
        """Puts the paths of modules in the place of their identities."""
        paths = {str(key): inventory.path_of(module) for key, (_, module) in inventory.modules.items()}
        return lambda place: (
            place._replace(module=paths.get(place.module)) if place and place.module else place
        )

    def end_step(self) -> None:
        self._step_start, self._first_call = len(self.recorder.graph), None
        self.recorder.graph.blind = None
        self.reentrant = False

    def _restart(self) -> None:
        self.recorder = Recorder(self.places)
        self.recorder.probe = Probe(self.recorder)
        self.recorder.graph.limit = min(self.recorder.graph.limit, MAX_NODES)
        self._step_start = 0
        self._first_call = None
        self._early_escapes = None

    def _untraced(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.pause():
            return original(*args, **kwargs)

    def _swap(self, original: Callable[..., Any], *tensors: Any) -> Any:
        for tensor in tensors:  # It refuses tensors to which a weak reference exists.
            self.recorder.values.release(tensor)
        return original(*tensors)
