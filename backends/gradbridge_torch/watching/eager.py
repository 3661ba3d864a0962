"""Observing one gradient call of a script."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from gradbridge.plugin import Failure, Gradient, Gradients, Observation, Parameter, ancestors
from gradbridge_torch import internals
from gradbridge_torch.measuring import is_dtensor, summarise
from gradbridge_torch.parameters import describe
from gradbridge_torch.tracing.backward import FailureFinder
from gradbridge_torch.tracing.history import leaves_behind
from gradbridge_torch.watching.calls import GradientCall
from gradbridge_torch.watching.names import Roster
from gradbridge_torch.watching.recorder import ScriptRecorder


class EagerStep:
    def __init__(self, call: GradientCall, roster: Roster, recorder: ScriptRecorder | None) -> None:
        self.call, self._roster, self._recorder = call, roster, recorder
        self.reached = {id(leaf): leaf for leaf in leaves_behind(call.roots)}
        used = list(self.reached.values())
        if recorder:
            self._ends = recorder.ends(call.roots)
            self._nodes, self._escapes = recorder.step_nodes(list(self._ends.values()))
            used += recorder.leaves_among(self._nodes)
        stand_for = roster.parameters_behind(call.inputs or ())
        used += [parameter for parameter in stand_for.values() if parameter.is_leaf]
        self.inventory = roster.enrol(leaf for leaf in used if leaf.requires_grad)
        if not any(root.requires_grad for root in call.roots) or roster.has_nothing_to_train():
            self.inventory = roster.enrol(used)  # A frozen model may be the very fault.
        self.leaves = dict(self.inventory.leaves())
        roster.claim(used)
        self.tensors = roster.of_this_thread(self.inventory.tensors)
        if call.inputs is None:
            data = [leaf for leaf in used if leaf.requires_grad] if roster.may_train_inputs(used) else []
        else:
            names = {id(tensor): name for name, tensor in self.tensors.items()}
            asked = [(names.get(id(stand_for[id(tensor)])), tensor) for tensor in call.inputs]
            self.tensors = {name: tensor for name, tensor in asked if name is not None}
            self.leaves |= self.tensors
            data = [tensor for name, tensor in asked if name is None]
        self.inputs = roster.name_inputs(data, self.inventory)
        """The tensors whose gradient is wanted, and that are no parameters."""
        self.tensors |= self.inputs
        self.leaves |= self.inputs
        self._finder: FailureFinder | None = None
        self._accumulating: set[str] = set()
        self._arrived: dict[str, Gradient | None] = {}

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Listen to the backward pass, without changing any gradient."""
        with ExitStack() as stack:
            for name, tensor in self.tensors.items() if self.call.stores else ():
                # An old gradient hides whether a new one comes, and an optimizer in a hook clears that.
                consumed = internals.has_post_accumulate_hooks(tensor)
                if tensor.requires_grad and (consumed or tensor.grad is not None):
                    self._accumulating.add(name)
                    stack.enter_context(
                        self.leaves[name].register_hook(partial(self._arrive, name, consumed))
                    )
            if self._recorder and self._recorder.builder.probe:
                builder = self._recorder.builder
                self._finder = FailureFinder(builder.graph, builder.values.history, self.call.roots)
                stack.enter_context(self._finder.listening())
                stack.enter_context(
                    self._recorder.builder.probe.backward(self.call.roots, self._recorder.safely)
                )
            yield

    def gradients(self, result: Any) -> dict[str, Gradient | None]:
        """What the call gave. A parameter whose gradient cannot be found is left out."""
        if not self.call.stores:
            plain = (None if value is None else internals.unwrapped(value) for value in result)
            returned = dict(zip(map(id, self.call.inputs or ()), plain, strict=False))
            return summarise({name: returned.get(id(tensor)) for name, tensor in self.tensors.items()})
        missed = self._accumulating - self._arrived.keys()
        found = summarise({name: None if name in missed else t.grad for name, t in self.tensors.items()})
        found |= {name: gradient for name, gradient in self._arrived.items() if gradient}
        # FSDP2 keeps a gradient to itself until it reduces it.
        return {
            name: gradient
            for name, gradient in found.items()
            if gradient or self.leaves[name] is self.tensors[name] or not self.reaches(name)
        }

    def reaches(self, name: str) -> bool:
        return id(self.leaves[name]) in self.reached

    def failure(self, error: BaseException) -> Observation | None:
        """The parameters that an exception of the call concerns, or None if it is about something else."""
        if not all(root.requires_grad for root in self.call.roots):
            return self.observation(dict.fromkeys(self._read_by_loss() or self.tensors))
        unreached = [name for name in self.tensors if not self.reaches(name)]
        if self.call.inputs is not None and unreached and "not have been used" in str(error):
            return self.observation(dict.fromkeys(unreached))
        if self._finder is not None and self._finder.running is not None and self._recorder:
            parts = self._finder.parted({name: self.leaves[name] for name in self.tensors})
            failure = self._finder.explain(error)
            failure = failure._replace(location=self._recorder.relocator(self.inventory)(failure.location))
            return self.observation(
                {name: failure for key, part in parts.items() if any(key) for name in part}
            )
        return None

    def observation(self, gradients: Gradients) -> Observation:
        """The step as the core wants it, for the parameters that `gradients` names."""
        names = self._meant_to_learn(gradients)
        parameters = list(map(self._describe, names))
        recorder = self._recorder
        if recorder is None or recorder.builder.probe is None:
            return Observation(parameters, None, self._losses(), gradients)
        nodes = {name: recorder.node_of(self.leaves[name]) for name in names}
        excerpt = recorder.excerpt(self._nodes, self._escapes, self.inventory)
        graph = excerpt.graph(nodes, self._ends)
        whole = recorder.builder.probe.flow(
            {n: node for n, node in nodes.items() if node is not None}, gradients
        )
        caveats = [*internals.caveats(), *recorder.caveats()]
        return Observation(
            parameters, graph, self._losses(), gradients, lambda: excerpt.flow(graph, whole), caveats
        )

    def _describe(self, name: str) -> Parameter:
        parameter = describe(
            name, self.inputs[name] if name in self.inputs else self.inventory.variables[name]
        )
        if parameter.frozen and self._recorder:
            return parameter._replace(location=self._recorder.frozen_at.get(id(self.tensors[name])))
        return parameter

    def _meant_to_learn(self, gradients: Mapping[str, Gradient | Failure | None]) -> list[str]:
        """A target network or a teacher gets no gradient and is in no optimizer, as it should be."""
        held = self._roster.held()
        if held is None or self.call.inputs is not None:
            return list(gradients)
        return [
            name
            for name, gradient in gradients.items()
            if gradient
            or name in self.inputs
            or id(self.tensors[name]) in held
            or not self.tensors[name].requires_grad
        ]

    def _read_by_loss(self) -> list[str]:
        if self._recorder is None:
            return []
        builder = self._recorder.builder
        read = ancestors(self._ends.values(), builder.graph.sources)
        return [name for name in self.tensors if builder.values.known_leaf(self.leaves[name]) in read]

    def _losses(self) -> dict[str, float] | None:
        root, *others = map(internals.unwrapped, self.call.roots)
        if others or root.is_nested or root.numel() != 1 or root.is_complex() or is_dtensor(root):
            return None
        return {"total": float(root.detach())}

    def _arrive(self, name: str, measure: bool, gradient: Any) -> None:
        if gradient is not None:
            self._arrived[name] = summarise({name: gradient})[name] if measure else None
