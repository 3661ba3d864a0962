"""Reading from a jaxpr what it does with weights and gradients: its updates, and what its results hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Literal

from gradbridge.plugin import Location, Parameter
from gradbridge_jax import internals
from gradbridge_jax.jaxprs.program import bind, called_body, opened
from gradbridge_jax.tracing.places import Place, Places
from gradbridge_jax.watching.lineage import (
    CHOICES,
    COPIES,
    GATE,
    Change,
    Mark,
    OfGradient,
    OfWeight,
    Owner,
    derive,
    has_gradient,
    is_trained,
    seeds,
)
from gradbridge_jax.watching.taps import TAP, GradientCall, Reading, steps_in

_MAX_FORMULA_DEPTH = 100
_CHECKS = ("is_finite", "eq", "ne")
"""A guard against NaN and Inf is made of these."""


class Value:
    """A variable of the jaxpr. A call's body shares the values of its operands."""

    def __init__(self, aval: Any, sources: Sequence[Value] = (), mark: Mark = None) -> None:
        self.shape, self.dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", None)
        self.sources, self.mark = list(sources), mark
        self.op = ""
        self.position: int | None = None
        """The value's index among the inputs of the call, if it is one."""
        self.constant: Any = None
        self.formula: tuple[Any, int] | None = None
        """The equation that computes it from scalars alone, and which of its results it is."""
        self.depth = 0

    @property
    def is_copy(self) -> bool:
        return self.op in COPIES and len(self.sources) == 1

    @property
    def is_computable(self) -> bool:
        return self.shape == () and (self.position, self.formula, self.constant is None) != (None, None, True)

    def compute(self, inputs: Mapping[int, Any], known: dict[Value, Any]) -> Any:
        """From the scalar inputs of a call, by position. None if it needs one that is not among them."""
        if self.formula is None:
            return self.constant if self.position is None else inputs.get(self.position)
        if self not in known:
            eqn, index = self.formula
            operands = [source.compute(inputs, known) for source in self.sources]
            known[self] = None if any(each is None for each in operands) else bind(eqn, operands)[index]
        return known[self]


class Survey:
    """One pass over a jaxpr, with calls inlined and the body of each loop read once."""

    def __init__(
        self,
        closed: Any,
        marks: Sequence[Mark] = (),
        parameters_of: Callable[[GradientCall], Sequence[Parameter]] = lambda site: site.parameters,
    ) -> None:
        """`marks` are those of the inputs."""
        self._parameters_of, self._places = parameters_of, Places()
        self._enclosing: list[Any] = []
        self._repeats = 1
        self._roots: list[Value] = []
        self._made: dict[Owner, tuple[Change, Value, int]] = {}
        self._calls: Counter[Hashable] = Counter()
        self._chosen: set[Hashable] = set()
        self.proposes = False
        """Whether it may go back to the old weights once it has tried the new ones, as a sampler does."""
        self.is_guarded = False
        """Whether it tests a loss, or something that comes of a gradient, for NaN."""
        self.feeds_optax = False
        self.losses: list[Value] = []
        self.gradients: dict[Value, str] = {}
        inputs = [Value(var.aval) for var in closed.jaxpr.invars]
        for position, value in enumerate(inputs):
            value.position, value.mark = position, marks[position] if marks else None
        self.outputs = self._inline(closed, inputs)
        self.read = {i: v.mark.owner for i, v in enumerate(inputs) if type(v.mark) is OfWeight}
        """The inputs that are parameters."""
        self.written = {
            position: mark.owner.parameter.name
            for position, value in enumerate(self.outputs)
            if type(mark := value.mark) is OfWeight and mark.change
        }
        """The results that are new weights."""
        self.uses_gradients = any(
            type(v.mark) is OfGradient and v not in self.gradients for v in self.outputs
        )
        """Whether some result is computed from them."""
        live = _behind([*self._roots, *self.outputs])
        final = {m.owner: m.change for v in self.outputs if type(m := v.mark) is OfWeight and m.change}
        self.changes = [final.get(o, change) for o, (change, value, _) in self._made.items() if value in live]
        changed = {change.owner for change in self.changes}
        self.replaced = {i: owner.parameter.name for i, owner in self.read.items() if owner in changed}
        """The inputs that are old weights."""
        self.dropped = [change for change, value, _ in self._made.values() if value not in live]
        self.repeats: Counter[Hashable] = Counter(
            {o.call: repeats for o, (_, _, repeats) in self._made.items()}
        )
        """For each gradient call, how often the weights that it read are updated."""
        del self._parameters_of, self._roots, self._made

    def _inline(self, body: Any, operands: Sequence[Value]) -> list[Value]:
        jaxpr, constants = opened(body)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        env.update((var, _constant(var.aval, c)) for var, c in zip(jaxpr.constvars, constants, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [_constant(a.aval, a.val) if type(a) is Literal else env[a] for a in atoms]

        for eqn in jaxpr.eqns:
            self._enclosing.append(eqn)
            env.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
            self._enclosing.pop()
        return read(jaxpr.outvars)

    def _equation(self, eqn: Any, operands: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if eqn.primitive is TAP:
            return self._tap(Reading(params["site"], operands))
        if body := params["jaxpr"] if name == "shard_map" else called_body(eqn):
            return self._inline(body, operands)
        if name == "scan":
            first, count = internals.scan_layout(eqn)
            return self._loop(eqn, params["jaxpr"], operands, first, count, params["length"])
        if name == "while":
            operands, first = operands[params["cond_nconsts"] :], params["body_nconsts"]
            results = self._loop(eqn, params["body_jaxpr"], operands, first, len(operands) - first, 1)
            self._roots += results  # Its condition may read any of them.
            return results
        if name == "cond":
            return self._cond(eqn, operands)
        if eqn.effects:
            self._roots += operands
        if name == "mul" and not self.feeds_optax and has_gradient(operand.mark for operand in operands):
            stacks = (internals.frames(each.source_info.traceback) for each in self._enclosing)
            self.feeds_optax = any(internals.is_optax_update(code) for stack in stacks for code, _ in stack)
        if name == "is_finite" or (name in _CHECKS and operands[0] is operands[1]):
            self.is_guarded |= operands[0] in self.losses or is_trained(operands[0].mark)
        is_one_to_one = name == "device_put"
        results = [
            self._result(name, operands[at : at + 1] if is_one_to_one else operands, var.aval)
            for at, var in enumerate(eqn.outvars)
        ]
        depth = 1 + max((operand.depth for operand in operands), default=0)
        is_pure = not eqn.effects and "callback" not in params and depth < _MAX_FORMULA_DEPTH
        if is_pure and all(operand.is_computable for operand in operands):
            for index, value in enumerate(results):
                value.formula, value.depth = (eqn, index), depth
        return results

    def _result(self, op: str, operands: Sequence[Value], aval: Any) -> Value:
        value = Value(aval, operands)
        value.op = op
        marks = [operand.mark for operand in operands]
        mark = value.mark = derive(op, operands, marks, value, self._locate) if operands else None
        if op in ("add", "sub") and type(mark) is OfWeight and mark.change and has_gradient(marks):
            self._made[mark.owner] = mark.change, value, self._repeats
        elif op in CHOICES and type(mark) is OfWeight and mark.change and mark.owner.call not in self._chosen:
            self._chosen.add(mark.owner.call)
            self.proposes |= _accepts_or_rejects(operands[0], operands[1:])
        return value

    def _tap(self, reading: Reading) -> list[Value]:
        self._roots += reading.operands
        parameters = self._parameters_of(reading.site)
        model = parameters[0].name if parameters else None
        owners = [Owner(parameter, (model, self._calls[model])) for parameter in parameters]
        self._calls[model] += 1
        for value, mark in seeds(owners, reading.inputs, reading.gradients):
            value.mark = mark
            # In mixed precision the loss reads a cast, and the update goes to the original.
            while type(mark) is OfWeight and value.is_copy:
                value = value.sources[0]
                value.mark = mark
        if reading.site.has_loss:
            self.losses.append(reading.operands[0])
        self.gradients.update(zip(reading.gradients, (p.name for p in parameters), strict=True))
        return []

    def _loop(
        self, eqn: Any, body: Any, operands: list[Value], first: int, count: int, length: int
    ) -> list[Value]:
        inner = zip(opened(body)[0].invars[first:], operands[first:], strict=True)
        varying = [Value(var.aval, [operand], operand.mark) for var, operand in inner]
        outer, self._repeats = self._repeats, self._repeats * length
        results = self._inline(body, [*operands[:first], *varying])
        self._repeats = outer
        for carry, result in zip(varying[:count], results, strict=False):
            carry.sources.append(result)
        outputs = [Value(var.aval, [r], r.mark) for var, r in zip(eqn.outvars, results, strict=True)]
        self.losses += [output for output in outputs if output.sources[0] in self.losses]
        return outputs

    def _cond(self, eqn: Any, operands: list[Value]) -> list[Value]:
        branches = [self._inline(branch, operands[1:]) for branch in eqn.params["branches"]]
        # A branch that makes its own gradient call is a step only when it is taken.
        mark = operands[0].mark if has_gradient([operands[0].mark]) else GATE
        index = Value(eqn.invars[0].aval, operands[:1], None if steps_in([eqn]) else mark)
        choices = zip(eqn.outvars, zip(*branches, strict=True), strict=True)
        return [self._result("cond", [index, *results], var.aval) for var, results in choices]

    def _locate(self) -> Location | None:
        place = Place()
        for eqn in self._enclosing:
            place = self._places.of(eqn, place)
        return place.location and place.location._replace(module=None)


def bound(factors: Sequence[Any], inputs: Mapping[int, Any], known: dict[Value, Any]) -> tuple[Any, ...]:
    """A survey's factors, as functions that give their values in one call. None is one that is not known."""
    return tuple(partial(f.compute, inputs, known) if f and f.is_computable else None for f in factors)


def _constant(aval: Any, constant: Any) -> Value:
    value = Value(aval)
    if isinstance(aval, jax.core.ShapedArray) and aval.shape == ():
        value.constant = constant
    return value


def _accepts_or_rejects(condition: Value, cases: Sequence[Value]) -> bool:
    """Whether it chooses between new weights and those that they came from, by what the new ones give."""
    new = [case for case in cases if type(case.mark) is OfWeight and case.mark.change]
    if len(new) != 1 or new[0] not in _behind([condition], not_through=_CHECKS):
        return False
    return not _behind(new[0].sources).isdisjoint(case for case in cases if case is not new[0])


def _behind(starts: Sequence[Value], not_through: Collection[str] = ()) -> set[Value]:
    seen, pending = set(starts), list(starts)
    while pending:
        value = pending.pop()
        fresh = {source for source in value.sources if source not in seen and value.op not in not_through}
        seen |= fresh
        pending += fresh
    return seen
