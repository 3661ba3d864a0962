"""Running a program to see what some of its equations get, however deep they lie."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradbridge_jax import internals
from gradbridge_jax.jaxprs.devices import Devices
from gradbridge_jax.jaxprs.program import (
    ESCAPE,
    Program,
    apply,
    called_body,
    nested_equations,
    opened,
    read,
    silenced,
    variables,
    with_copied_refs,
)

_ITERATIONS = 2
"""Of a scan. The first often starts from zeros."""


class Sample(NamedTuple):
    """Inputs on which a program can be replayed. There are none if they could not be had."""

    inputs: Sequence[Any]
    devices: Devices | None = None


def operands_in(program: Program, sample: Callable[[], Sample], wanted: Collection[Any]) -> dict[Any, Sample]:
    """The values of the operands of each wanted equation."""
    inputs, devices = sample()
    search = _Search(wanted)
    env = dict(zip(program.inputs, with_copied_refs(inputs), strict=False))
    last_reader = {var: eqn for eqn in program.eqns for var in variables(eqn.invars)}
    for eqn in program.eqns if inputs else ():
        search.look_into(eqn, env, devices)
        if len(search.found) == len(wanted):
            break
        _run(eqn, env, devices)
        for var in variables(eqn.invars):
            if last_reader[var] is eqn:
                env.pop(var, None)
    return search.found


class _Search:
    def __init__(self, wanted: Collection[Any]) -> None:
        self._wanted = wanted
        self.found: dict[Any, Sample] = {}

    def look_into(self, eqn: Any, env: dict[Any, Any], devices: Devices | None) -> None:
        if eqn in self._wanted:
            self.found[eqn] = Sample(read(env, eqn.invars), devices)
        elif any(inner in self._wanted for inner in nested_equations([eqn])):
            self._descend(eqn, with_copied_refs(read(env, eqn.invars)), devices)

    def _descend(self, eqn: Any, operands: list[Any], devices: Devices | None) -> None:
        name, params = eqn.primitive.name, eqn.params
        if body := called_body(eqn):
            self._call(body, operands, devices)
        elif devices:
            return
        elif name == "shard_map":
            devices = Devices(eqn)
            self._call(params["jaxpr"], [devices.entry(i)(o)[0] for i, o in enumerate(operands)], devices)
        elif name == "cond":
            branches = params["branches"]
            self._call(branches[np.clip(int(operands[0]), 0, len(branches) - 1)], operands[1:], None)
        elif name == "scan":
            first, count = internals.scan_layout(eqn)
            carries = operands[first : first + count]
            for index in range(params["length"])[:: -1 if params["reverse"] else 1][:_ITERATIONS]:
                members = [sequence[index] for sequence in operands[first + count :]]
                carries = self._call(params["jaxpr"], [*operands[:first], *carries, *members], None)[:count]

    def _call(self, body: Any, operands: Sequence[Any], devices: Devices | None) -> list[Any]:
        jaxpr, constants = opened(body)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        for eqn in jaxpr.eqns:
            self.look_into(eqn, env, devices)
            _run(eqn, env, devices)
        return read(env, jaxpr.outvars)


def _run(eqn: Any, env: dict[Any, Any], devices: Devices | None) -> None:
    if eqn.primitive is not ESCAPE and (quiet := silenced(eqn)) is not None:
        operands = read(env, eqn.invars)
        results = devices.operation(quiet, operands)(*operands) if devices else apply(quiet, operands)
        env.update(zip(eqn.outvars, results, strict=True))
