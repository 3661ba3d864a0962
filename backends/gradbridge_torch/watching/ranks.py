"""Comparing the ranks of a watched job before a backward pass in which they would wait for each other."""

from __future__ import annotations

import json
import math
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradbridge.plugin import TOTAL, Gradient, Graph, Monitor, Observation
from gradbridge_torch import internals
from gradbridge_torch.distributed.job import shard_count, whole_norms
from gradbridge_torch.distributed.peers import Peers, ranks_in, ranks_sharing
from gradbridge_torch.measuring import is_dtensor
from gradbridge_torch.parameters import Inventory, describe
from gradbridge_torch.tracing.history import leaves_behind
from gradbridge_torch.watching.calls import GradientCall
from gradbridge_torch.watching.eager import EagerStep
from gradbridge_torch.watching.recorder import ScriptRecorder

# Sharded norms need every rank, so their schedule may depend on nothing that is local to one.
SHARDED_EARLY_STEPS, SHARDED_INTERVAL = 100, 29
_REACHED = Gradient(1.0)


class _Engine:
    """A DDP wrapper, or all FSDP2 modules, with the parameters whose gradients it waits for."""

    def __init__(self, wrapper: Any, inventory: Inventory, number: int) -> None:
        self.wrapper = wrapper
        ranks = (
            ranks_in(wrapper.process_group)
            if wrapper is not None
            else ranks_sharing(inventory.tensors.values())
        )
        self.peers = Peers(f"watch{number}", ranks)
        self.rounds = 0
        self.missing: list[str] = []
        self.update(inventory)

    def update(self, inventory: Inventory) -> None:
        leaves = inventory.leaves()
        sharded = (part for part, _ in internals.sharded_parameters(inventory.all_modules()))
        own = set(map(id, self.wrapper.parameters() if self.wrapper is not None else sharded))
        self.leaves = {name: leaves[name] for name, tensor in inventory.tensors.items() if id(tensor) in own}
        self.parameters = [describe(name, inventory.variables[name]) for name in self.leaves]

    def will_reduce(self) -> bool:
        wrapper = self.wrapper
        if wrapper is None:
            return True
        return bool(
            wrapper.require_backward_grad_sync
            and not (wrapper.find_unused_parameters or wrapper.static_graph)
        )


class Ranks:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._engines: dict[int, _Engine] = {}
        self._in_first_trace = True
        self._out_of_step = self._differ = self._tells = False
        self._is_sharded = False
        self._saw_nonfinite = False
        monitor.silent = torch.distributed.get_rank() != 0

    @property
    def is_due(self) -> bool:
        """Whether all ranks take the norms of sharded gradients in this step."""
        steps = self._monitor.steps
        return self._is_sharded and (
            steps < SHARDED_EARLY_STEPS or steps % SHARDED_INTERVAL == 0 or self._saw_nonfinite
        )

    def before_gather(self, unit: Any, inventory: Inventory) -> None:
        """FSDP2 gathers each unit as it is called, so a rank that skips one fails in the forward pass."""
        if self._in_first_trace:
            self._find_engines(inventory)
            own = {id(part) for part, _ in internals.sharded_parameters([unit])}
            self._compare_units([name for name, tensor in inventory.tensors.items() if id(tensor) in own])

    def before_backward(
        self, call: GradientCall, step: EagerStep | None, recorder: ScriptRecorder | None
    ) -> None:
        self._in_first_trace &= self._monitor.tracing
        if step is not None:
            self._find_engines(step.inventory)
        if self._in_first_trace:
            self._compare_units([])
        if self._out_of_step:
            return
        engines = [engine for engine in self._engines.values() if engine.will_reduce()]
        if not engines:
            return
        reached = step.reached if step else set(map(id, leaves_behind(call.roots)))
        for engine in engines:
            missing = [
                name for name, leaf in engine.leaves.items() if leaf.requires_grad and id(leaf) not in reached
            ]
            if self._in_first_trace and step is not None:
                gradients = {name: None if name in missing else _REACHED for name in engine.leaves}
                self._differ |= len(set(engine.peers.exchange(json.dumps(missing)))) > 1
                if self._differ:
                    self._monitor.compare_ranks(step.observation(gradients), engine.peers.exchange)
            else:
                self._compare_on_change(engine, missing)
            engine.missing = missing

    def has_told_mismatch(self) -> bool:
        """After a failed backward pass, whether the ranks are known to differ, which explains it."""
        for engine in self._engines.values():
            if engine.peers.store.check([engine.peers.key("told", engine.rounds)]):
                self._monitor.silent = not self._tells  # One rank's report must not replace the other's.
                return True
        return self._out_of_step or self._differ

    def whole_gradients(self, step: EagerStep, own: dict[str, Gradient | None]) -> dict[str, Gradient | None]:
        """The norm of one shard says little, so sharded gradients count only when all ranks add them up."""
        sharded = {name for name in own if is_dtensor(step.tensors[name])}
        if not self.is_due:
            return {name: gradient for name, gradient in own.items() if name not in sharded}
        parts = {
            name: (gradient.norm, shard_count(step.tensors[name]))
            for name, gradient in own.items()
            if gradient and name in sharded
        }
        norms = whole_norms(Peers("norms", ranks_sharing(step.inventory.tensors.values())), parts)
        self._saw_nonfinite = not all(map(math.isfinite, norms.values()))
        return {**own, **{name: Gradient(norm) for name, norm in norms.items()}}

    def _find_engines(self, inventory: Inventory) -> None:
        modules = inventory.all_modules()
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._is_sharded = any(map(is_dtensor, inventory.tensors.values()))
        for wrapper in [*wrappers, *[None] * any(map(internals.is_fsdp, modules))]:
            if id(wrapper) in self._engines:
                self._engines[id(wrapper)].update(inventory)
            else:
                self._engines[id(wrapper)] = _Engine(wrapper, inventory, len(self._engines))

    def _compare_units(self, names: list[str]) -> None:
        """Compare the parameters that each rank gathers next. A rank at its backward pass names none."""
        engine = self._engines.get(id(None))
        if engine is None or self._out_of_step:
            return
        units = [json.loads(text) for text in engine.peers.exchange(json.dumps(names))]
        if any(unit != names for unit in units):
            self._out_of_step = True
            order = list(engine.leaves)
            skipped = min(filter(None, units), key=lambda unit: order.index(unit[0]))
            self._monitor.compare_replicas(
                [_lacking(engine, [] if u == skipped else skipped, _reading_nothing()) for u in units]
            )

    def _compare_on_change(self, engine: _Engine, missing: list[str]) -> None:
        """Each rank posts what it lacks and goes on. Only one whose list has changed waits for the others."""
        peers = engine.peers
        engine.rounds += 1
        peers.store.set(peers.key("lacks", peers.rank), json.dumps([engine.rounds, missing]))
        if missing == engine.missing:
            return
        posts: dict[int, Any] = {}

        def has_posted(rank: int) -> bool:
            key = peers.key("lacks", rank)
            posts[rank] = json.loads(peers.store.get(key)) if peers.store.check([key]) else [0, []]
            return bool(posts[rank][0] >= engine.rounds)

        peers.wait(has_posted)
        lists = [posts[rank][1] for rank in peers.ranks if posts[rank][0] == engine.rounds]
        if len(lists) < len(peers.ranks) or all(theirs == missing for theirs in lists):
            return
        if peers.store.add(peers.key("told", engine.rounds), 1) == 1:
            self._tells, self._monitor.silent = True, False  # Rank 0 may be stuck already.
            self._monitor.compare_replicas([_lacking(engine, theirs) for theirs in lists])


def _lacking(engine: _Engine, missing: list[str], graph: Graph | None = None) -> Observation:
    gradients = {name: _REACHED for name in engine.leaves if name not in missing}
    return Observation(engine.parameters, graph, gradients=gradients)


def _reading_nothing() -> Graph:
    graph = Graph()
    graph.terms[TOTAL] = graph.add("constant")
    return graph
