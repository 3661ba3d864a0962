"""What becomes of the gradients. `updates` and `set_value` are this library's optimizers."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from gradbridge.plugin import Handling, Health, Location, Monitor, Parameter, Update
from gradbridge_theano.evaluation.interpreter import Interpreter
from gradbridge_theano.internals import Library
from gradbridge_theano.losses import converted
from gradbridge_theano.measuring import health_of
from gradbridge_theano.parameters import Values, stored_value
from gradbridge_theano.recognition import is_free, is_shared
from gradbridge_theano.tracing.objective import Objective
from gradbridge_theano.tracing.places import Places
from gradbridge_theano.tracing.traversal import ordered
from gradbridge_theano.watching.formulas import Formula, formula_of, is_sum_with
from gradbridge_theano.watching.marks import gradient_names
from gradbridge_theano.watching.replay import quietly
from gradbridge_theano.watching.signature import Signature

# A script may look at its loss a few times without meaning to train.
_EVALUATIONS_OF_A_LOOP = 10


class Buffer:
    """A shared variable that stores a gradient, or a running sum of them, for a later update."""

    def __init__(self, names: Collection[str], accumulates: bool) -> None:
        self.names, self.accumulates = names, accumulates
        self.is_unused = False
        """A gradient has been stored since the last update."""
        self.is_spent = False
        """An update has used it, and nothing has reset it since."""


class Optimizer:
    """The updates of one function."""

    def __init__(
        self, library: Library, signature: Signature, names: Mapping[Any, str], buffers: Mapping[Any, Buffer]
    ) -> None:
        self._library, self._signature, self._buffers = library, signature, buffers
        self.variables = {names[variable]: variable for variable in signature.written if variable in names}
        self.buffers = [variable for variable in signature.written if variable in buffers]
        found = {name: self._formula(name, variable) for name, variable in self.variables.items()}
        self.formulas = {name: formula for name, formula in found.items() if formula}
        places = (Places(library).of(signature.updates[self.variables[name]]) for name in self.formulas)
        self.location = next(filter(None, places), signature.location)

    def describe(self, arguments: Values) -> Update:
        with quietly():
            parameters = _described(self._library, self.variables)
            return Update(parameters, self.location, self._rates(arguments), sources=self._swaps())

    def describe_stored(self, arguments: Values) -> Update:
        """For a function that applies what another has stored."""
        stored = {name: each.carrier for name, each in self.formulas.items() if each.carrier in self._buffers}
        empty = [name for name, buffer in stored.items() if health_of(stored_value(buffer)) == Health.ZERO]
        reused = [name for name, buffer in stored.items() if self._buffers[buffer].is_spent]
        return self.describe(arguments)._replace(without_gradient=empty, reused=set(reused) - set(empty))

    def _formula(self, name: str, variable: Any) -> Formula | None:
        def names_of(each: Any) -> Collection[str] | None:
            return self._buffers[each].names if each in self._buffers else gradient_names(each)

        def handed_in(each: Any) -> Collection[str]:
            return [name] if is_free(each) and getattr(each.type, "ndim", 0) == variable.type.ndim > 0 else []

        new_value = self._signature.updates[variable]
        return formula_of(new_value, names_of) or formula_of(new_value, handed_in)

    def _rates(self, arguments: Values) -> dict[str, float]:
        factors = list(dict.fromkeys(each for formula in self.formulas.values() for each in formula.factors))
        replaced = set(self._signature.replaced)
        factors = [each for each in factors if replaced.isdisjoint(ordered([each]).variables)]
        inputs = {leaf: converted(leaf, arguments[leaf]) for leaf in filter(is_free, ordered(factors).leaves)}
        values = Interpreter(self._library).evaluate(factors, inputs)
        numbers = {each: float(abs(np.asarray(v).item())) for each, v in zip(factors, values, strict=True)}
        return {
            name: math.prod(numbers[each] for each in formula.factors)
            for name, formula in self.formulas.items()
            if formula.factors and all(each in numbers for each in formula.factors)
        }

    def _swaps(self) -> dict[str, str]:
        """`q + dH/dp` beside `p - dH/dq` is no mistake, so all must move in the same direction."""
        formulas = self.formulas
        applied = {name for formula in formulas.values() for name in formula.names}
        swaps = {name: min(each.names) for name, each in formulas.items() if name in applied - each.names}
        return swaps if len({formulas[name].is_negated for name in swaps}) == 1 else {}


class Training:
    """Which variables the script trains, and by what means."""

    def __init__(self, library: Library, monitor: Monitor, names: Mapping[Any, str]) -> None:
        self._library, self._monitor, self._names = library, monitor, names
        self.changing: WeakSet[Any] = WeakSet()
        """The shared variables that an update or `set_value` may write."""
        self._updated: WeakSet[Any] = WeakSet()
        self._assigned: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        """The parameters that were set since `grad` was asked for them, with the `id` of the last value."""
        self._by_hand: dict[Location | None, dict[str, Any]] = {}
        self._buffers: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()
        self._built: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._unapplied: dict[str, Location | None] = {}
        self._evaluations = 0
        self._has_optimizer = False
        self._written: set[str] = set()
        self._held: set[str] = set()
        self._models: set[frozenset[str]] = set()
        self._computed: set[str] = set()

    def asked(self, model: Collection[str]) -> None:
        """`grad` was called for these."""
        self._models.add(frozenset(model))

    def built(self, variable: Any, new_value: Any) -> None:
        """The script has added something to a parameter, symbolically."""
        if formula_of(new_value, gradient_names):
            self._built[new_value] = self._names[variable]
            self._unapplied[self._names[variable]] = Places(self._library).of(new_value)

    def compiled(self, signature: Signature, variables: Collection[Any]) -> Optimizer:
        """`variables` are those that the function computes, up to the gradients."""
        self._updated.update(signature.written)
        self.changing.update(signature.written)
        self._computed.update(name for each in variables for name in gradient_names(each) or ())
        # A loss at the would-be weights, as in a line search, is use enough.
        for each in set(variables).difference(signature.outputs.values()):
            self._unapplied.pop(self._built.get(each, ""), None)
        for variable in signature.written:
            new_value = signature.updates[variable]
            if variable not in self._names and (formula := formula_of(new_value, gradient_names)):
                accumulates = formula.is_linear and is_sum_with(new_value, variable)
                self._buffers[variable] = Buffer(formula.names, accumulates)
        optimizer = Optimizer(self._library, signature, self._names, self._buffers)
        if optimizer.formulas and all(gradient_names(each) is None for each in variables):
            self._monitor.handled(Handling("optimizer_made", list(optimizer.formulas), signature.location))
        return optimizer

    def assigned(self, variable: Any, value: Any) -> None:
        self.changing.add(variable)
        if variable in self._buffers:
            self._reset(variable, value, self._library.locator.here())
        if variable not in self._names:
            return
        # Putting the same array back, to measure at a fixed point, is no update.
        is_repeated = self._assigned.get(variable) == id(value) and np.array_equal(
            value, stored_value(variable)
        )
        if self._monitor.steps:
            self._assigned[variable] = id(value)
            if not is_repeated:
                self._by_hand.setdefault(self._library.locator.here(), {})[self._names[variable]] = variable

    def before_step(self, optimizer: Optimizer, is_new: bool) -> None:
        self._report_by_hand()
        if is_new:
            self._report_holdings()
        for variable in optimizer.buffers:
            self._buffers[variable].is_unused = True
        if optimizer.variables:
            self._monitor.optimizer(self._held.intersection(optimizer.formulas), stepped=True)
        self.evaluated()
        if self._evaluations == _EVALUATIONS_OF_A_LOOP:
            self._report_dropped()

    def evaluated(self) -> None:
        self._evaluations += 1

    def before_call(self, optimizer: Optimizer, arguments: Callable[[], Values]) -> None:
        """A function that computes no gradient may apply or clear a stored one."""
        if optimizer.formulas:
            self._monitor.optimizer(list(optimizer.formulas), stepped=True)
        if optimizer.formulas or (optimizer.variables and self._monitor.steps):
            self._monitor.update(optimizer, lambda: optimizer.describe_stored(arguments()))
        for formula in optimizer.formulas.values():
            if buffer := self._buffers.get(formula.carrier):
                buffer.is_unused, buffer.is_spent = False, buffer.accumulates

    def after_call(self, optimizer: Optimizer) -> None:
        for variable in optimizer.buffers:
            self._reset(variable, stored_value(variable), optimizer.location)

    def close(self) -> None:
        self._report_by_hand()
        self._report_holdings()
        dropped = self._report_dropped()
        for model in self._models:
            if model & self._computed and model.isdisjoint([*self._written, *dropped]):
                self._monitor.inputs(model)  # The script only wants to see these gradients.

    def _reset(self, variable: Any, value: Any, location: Location | None) -> None:
        buffer = self._buffers[variable]
        if buffer.is_unused and health_of(value) == Health.ZERO:
            self._monitor.handled(Handling("cleared", buffer.names, location))
        buffer.is_unused = buffer.is_spent = False

    def _report_by_hand(self) -> None:
        """All that is set between two steps is one update. Its line is the one that sets the most."""
        if not self._by_hand:
            return
        lines, self._by_hand = self._by_hand, {}
        variables = {name: variable for each in lines.values() for name, variable in each.items()}
        location = max(lines, key=lambda line: len(lines[line]))
        if not self._written.issuperset(variables):
            self._report_holdings()
        self._monitor.update("set_value", lambda: Update(_described(self._library, variables), location))

    def _report_holdings(self) -> None:
        """Call it only once training has begun, when the functions that belong together all exist."""
        names = dict(self._names)
        self._monitor.inputs([name for variable, name in names.items() if not is_shared(variable)])
        self._has_optimizer |= any(variable in self._updated for variable in names)
        self._written.update(n for v, n in names.items() if v in self._updated or v in self._assigned)
        if self._has_optimizer:  # Until an update writes a parameter, the script may have another optimizer.
            # What is written while its gradient is dropped follows something else, as a target network does.
            followers = self._written & (set().union(*self._models) - self._computed)
            self._monitor.fixed(followers)
            self._held = self._written - followers
            self._monitor.optimizer(self._held, stepped=False)

    def _report_dropped(self) -> list[str]:
        """A model whose new values were built, and whose loss is evaluated in a loop, is meant to learn."""
        # Without any step, weights that were loaded are a sign that the model is only evaluated.
        means = (self._updated, self._assigned) if self._monitor.steps else (self.changing,)
        written = {name for v, name in self._names.items() if any(v in each for each in means)}
        idle = {name for model in self._models if model.isdisjoint(written) for name in model}
        dropped = [name for name in self._unapplied if name in idle]
        if not dropped or self._evaluations < _EVALUATIONS_OF_A_LOOP:
            return []
        self._monitor.handled(Handling("dropped", dropped, self._unapplied[dropped[0]]))
        return dropped


def _described(library: Library, variables: Mapping[str, Any]) -> list[Parameter]:
    return Objective({}, variables).parameters(library, {})
