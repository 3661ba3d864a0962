"""Comparing the ranks of a watched job before a backward pass in which they would wait for each other."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradbridge import RankTimeoutError
from gradbridge.plugin import TOTAL, Gradient, Graph, Handling, Location, Monitor, Observation, Weight
from gradbridge_torch.distributed.job import shard_count, whole_norms
from gradbridge_torch.distributed.peers import Peers, ranks_in, ranks_sharing
from gradbridge_torch.internals import parallel
from gradbridge_torch.measuring import is_dtensor, weights_of
from gradbridge_torch.parameters import Inventory, describe
from gradbridge_torch.tracing.history import leaves_behind
from gradbridge_torch.tracing.places import LOCATOR
from gradbridge_torch.watching.calls import GradientCall
from gradbridge_torch.watching.eager import EagerStep

# Enough for the ranks' weights to part, even after an update with a learning rate of 0.
_UPDATES_TO_PART = 3
# A rank may go round the wrapper alone, to draw saliency maps, and must not be held up for long.
_WAIT_FOR_WEIGHTS = 10.0
_UNTRACED = "The ranks were compared by the leaves of their autograd graphs."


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
        self.is_bypassed, self.updates_since_bypass = False, 0
        self.bypassed_at: Location | None = None
        self.update(inventory)

    def update(self, inventory: Inventory) -> None:
        leaves = inventory.leaves()
        sharded = (part for part, _ in parallel.sharded_parameters(inventory.all_modules()))
        own = set(map(id, self.wrapper.parameters() if self.wrapper is not None else sharded))
        self.leaves = {name: leaves[name] for name, tensor in inventory.tensors.items() if id(tensor) in own}
        self.parameters = [describe(name, inventory.variables[name]) for name in self.leaves]

    def note_calls(self, called: Mapping[int, Location | None], step: EagerStep) -> bool:
        """Whether this step's forward pass has called the wrapped module, and not its wrapper."""
        if self.wrapper is None or id(self.wrapper) in called:
            return False
        inner = set(map(id, self.wrapper.modules()))
        places = [place for key, place in called.items() if key in inner]
        if not places or step.reached.keys().isdisjoint(map(id, self.leaves.values())):
            return False
        self.is_bypassed, self.bypassed_at = True, places[0]
        return True

    def parted_weights(self) -> list[str]:
        peers = self.peers
        own = {name: [weight.norm, weight.checksum] for name, weight in weights_of(self.leaves).items()}
        peers.store.set(peers.key("weights", peers.rank), json.dumps(own))
        try:
            peers.wait(lambda rank: bool(peers.store.check([peers.key("weights", rank)])), _WAIT_FOR_WEIGHTS)
        except RankTimeoutError:
            return []
        everyone = [json.loads(peers.store.get(peers.key("weights", rank))) for rank in peers.ranks]
        return [name for name in own if len({str(theirs.get(name)) for theirs in everyone}) > 1]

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
        self._called: dict[int, Location | None] = {}
        self._in_first_trace = True
        self._out_of_step = self._differ = self._tells = False
        self._is_sharded = False
        self._saw_nonfinite = False
        monitor.silent = torch.distributed.get_rank() != 0

    @property
    def is_due(self) -> bool:
        """Whether all ranks take the norms of sharded gradients. No rank may decide that alone."""
        return self._is_sharded and (self._monitor.scheduled or self._saw_nonfinite)

    def module_called(self, module: Any) -> None:
        if id(module) not in self._called:
            self._called[id(module)] = LOCATOR.here()

    def after_update(self) -> None:
        """Once a forward pass has gone round a wrapper, see whether the ranks' weights part."""
        for engine in self._engines.values():
            engine.updates_since_bypass += engine.is_bypassed
            if engine.is_bypassed and engine.updates_since_bypass == _UPDATES_TO_PART:
                engine.updates_since_bypass += 1
                if parted := engine.parted_weights():
                    self._monitor.handled(Handling("unreduced", parted, engine.bypassed_at))

    def before_gather(self, unit: Any, inventory: Inventory) -> None:
        """FSDP2 gathers each unit as it is called, so a rank that skips one fails in the forward pass."""
        if self._in_first_trace:
            self._find_engines(inventory)
            own = {id(part) for part, _ in parallel.sharded_parameters([unit])}
            self._compare_units([name for name, tensor in inventory.tensors.items() if id(tensor) in own])

    def before_backward(self, call: GradientCall, step: EagerStep | None) -> None:
        self._in_first_trace &= self._monitor.tracing
        called, self._called = self._called, {}
        if step is not None:
            self._find_engines(step.inventory)
        bypassed = [engine for engine in self._engines.values() if step and engine.note_calls(called, step)]
        if self._in_first_trace:
            self._compare_units([])
        if self._out_of_step:
            return
        engines = [
            engine for engine in self._engines.values() if engine.will_reduce() and engine not in bypassed
        ]
        if not engines:
            return
        reached = step.reached if step else set(map(id, leaves_behind(call.roots)))
        for engine in engines:
            missing = [
                name for name, leaf in engine.leaves.items() if leaf.requires_grad and id(leaf) not in reached
            ]
            if self._in_first_trace and step is not None:
                self._differ |= len(set(engine.peers.exchange(json.dumps(missing)))) > 1
                if self._differ:
                    traced = replace(
                        step.observation(dict.fromkeys(engine.leaves)), gradients=None, flow=None
                    )
                    self._monitor.compare_ranks(traced, engine.peers.exchange)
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

    def made_whole(
        self, step: EagerStep, own: dict[str, Gradient | None]
    ) -> tuple[dict[str, Gradient | None], dict[str, Weight]]:
        """The norm of one shard says little, so shards count only when all ranks add them up."""
        sharded = {name for name, tensor in step.tensors.items() if is_dtensor(tensor)}
        weights = {name: weight for name, weight in step.weights.items() if name not in sharded}
        if not self.is_due:
            return {name: gradient for name, gradient in own.items() if name not in sharded}, weights
        peers = Peers("norms", ranks_sharing(step.inventory.tensors.values()))

        def added_up(parts: Mapping[str, Gradient | Weight | None]) -> dict[str, float]:
            shards = {name: part for name, part in parts.items() if part and name in sharded}
            return whole_norms(peers, {n: (p.norm, shard_count(step.tensors[n])) for n, p in shards.items()})

        norms = added_up(own)
        self._saw_nonfinite = not all(map(math.isfinite, norms.values()))
        weights |= {name: step.weights[name]._replace(norm=n) for name, n in added_up(step.weights).items()}
        return {**own, **{name: Gradient(norm) for name, norm in norms.items()}}, weights

    def _find_engines(self, inventory: Inventory) -> None:
        modules = inventory.all_modules()
        wrappers: list[Any] = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._is_sharded = any(map(is_dtensor, inventory.tensors.values()))
        if any(map(parallel.is_fsdp, modules)):
            wrappers.append(None)  # All FSDP2 modules make one engine, which has no wrapper.
        for wrapper in wrappers:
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
            self._monitor.compare_replicas([_lacking(engine, [] if u == skipped else skipped) for u in units])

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
            self._monitor.compare_replicas([_lacking(engine, theirs, _UNTRACED) for theirs in lists])


def _lacking(engine: _Engine, missing: list[str], blind: str | None = None) -> Observation:
    """The structure of a rank's step, as far as the leaves that it reaches show it."""
    graph = Graph()
    nodes = {name: graph.add_parameter(name) for name in engine.leaves}
    graph.terms[TOTAL] = graph.add(
        "loss", None, [node for name, node in nodes.items() if name not in missing]
    )
    graph.blind = blind
    return Observation(engine.parameters, graph)
