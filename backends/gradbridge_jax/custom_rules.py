"""Finding the user's `custom_vjp` and `custom_jvp` rules in a program, and calling each alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from gradbridge.plugin import Application, CustomRule, Location, UnverifiableError, Verifier, below_decorators
from gradbridge_jax import internals
from gradbridge_jax.guards import unguarded
from gradbridge_jax.jaxprs.devices import local
from gradbridge_jax.jaxprs.operands import Sample, operands_in
from gradbridge_jax.jaxprs.program import (
    CUSTOM_RULES,
    ESCAPE,
    Program,
    bind,
    called_body,
    nested_equations,
    opened,
    read,
    silenced,
    variables,
    with_copied_refs,
)
from gradbridge_jax.jaxprs.trees import is_inexact
from gradbridge_jax.tracing.places import Place, Places
from gradbridge_jax.tracing.rules import Rules


class Use(NamedTuple):
    eqn: Any
    rule: CustomRule
    live: Sequence[int]


def offer_rules(
    verifier: Verifier, program: Program, uses: Sequence[Use], inputs: Callable[[], Sample] | None
) -> None:
    """`inputs` gives the values of the program's inputs, or nothing. It is called only to verify."""
    uses = [use for use in uses if verifier.wants(use.rule)]
    found = inputs and cache(partial(operands_in, program, inputs, {use.eqn for use in uses}))
    holders = holders_in(program) if uses and found and verifier.enabled else []
    for use in uses:
        verifier.offer(use.rule, found and partial(_Application, use, found, holders))


def holders_in(program: Program) -> list[object]:
    """The user's functions that running a program again may call."""
    places = Places()
    equations = nested_equations(program.eqns)
    return [
        f
        for e in equations
        if places.is_users_rule(e) or "callback" in e.params
        for f in internals.functions_of(e)
    ]


def uses_in(program: Program) -> list[Use]:
    """The custom rules through which the loss passes a gradient to a parameter."""
    finder = _Finder()
    if not finder.holds_rules(program.eqns):
        return []
    ends = variables([*program.terms.values(), *program.outputs])
    return finder.uses(program.eqns, set(program.inputs[: len(program.names)]), set(ends), Place())


class _Finder:
    def __init__(self) -> None:
        self._places = Places()
        self._rules = Rules(is_opaque=lambda eqn: self.holds_rules([eqn]))

    def holds_rules(self, eqns: Sequence[Any]) -> bool:
        return any(map(self._places.is_users_rule, nested_equations(eqns)))

    def uses(self, eqns: Sequence[Any], live: set[Any], needed: set[Any], outer: Place) -> list[Use]:
        """`live` variables pass a gradient on to a parameter, and `needed` ones get one from the loss."""
        found: list[Use] = []
        for eqn, passing in reversed(list(self._passing(eqns, live))):
            if needed.isdisjoint(eqn.outvars):
                continue
            needed.update(eqn.invars[index] for index in passing)
            if self._places.is_users_rule(eqn):
                found.insert(0, Use(eqn, self._described(eqn, passing, outer), passing))
            elif eqn.primitive.name not in CUSTOM_RULES and self.holds_rules([eqn]):
                for body in jaxprs_in_params(eqn.params):
                    pairs = zip(body.outvars, eqn.outvars, strict=False)
                    ends = [own for own, out in pairs if out in needed or eqn.primitive.name == "scan"]
                    place = self._places.of(eqn, outer)
                    found[:0] = self.uses(
                        body.eqns, self._live_in(eqn, body, live), set(variables(ends)), place
                    )
        return found

    def _passing(self, eqns: Sequence[Any], live: set[Any]) -> Iterator[tuple[Any, list[int]]]:
        """Each equation with the operands to which it passes gradient. Adds its results to `live`."""
        for eqn in eqns:
            given = [index for index, atom in enumerate(eqn.invars) if live.intersection(variables([atom]))]
            if given and eqn.primitive is not ESCAPE:
                answers = self._rules.ask(eqn, given)
                live.update(eqn.outvars[index] for answer in answers.values() for index in answer.outputs)
                yield eqn, [index for index in given if answers[index].outputs]

    def _live_in(self, eqn: Any, body: Any, live: set[Any]) -> set[Any]:
        pairs = zip(body.invars[::-1], eqn.invars[::-1], strict=False)
        inner = {own for own, atom in pairs if live.intersection(variables([atom]))}
        if eqn.primitive.name == "scan":
            first, count = internals.scan_layout(eqn)
            reached = set(inner)
            list(self._passing(body.eqns, reached))
            carries = zip(body.invars[first : first + count], body.outvars, strict=False)
            inner.update(start for start, end in carries if reached.intersection(variables([end])))
        return inner

    def _described(self, eqn: Any, live: Sequence[int], outer: Place) -> CustomRule:
        function, location = internals.custom_function(eqn), None
        for info in (function, internals.backward_function(eqn)):
            if info.func_filename and self._places.locator.is_user_file(info.func_filename):
                location = below_decorators(Location(info.func_filename, info.func_lineno, info.func_name))
        known = internals.argument_names(eqn)[-len(eqn.invars) :] if location else []
        names = [""] * (len(eqn.invars) - len(known)) + known
        inputs = tuple(names[index] or f"argument {index + 1}" for index in live)
        return CustomRule(function.func_name, location, self._places.of(eqn, outer).location, inputs)


class _Application(Application):
    def __init__(self, use: Use, found: Callable[[], dict[Any, Sample]], holders: Sequence[object]) -> None:
        self._eqn, self._live, self._found, self.holders = use.eqn, use.live, found, holders
        self._avals = [use.eqn.invars[index].aval for index in use.live]
        self._floats = [index for index, var in enumerate(use.eqn.outvars) if is_inexact(var.aval)]
        self._results = [use.eqn.outvars[index].aval for index in self._floats]
        self.is_half = any(aval.dtype.itemsize < 4 for aval in (*self._avals, *self._results))
        self._staged: dict[object, Any] = {}

    @cached_property
    def values(self) -> Sequence[Any]:  # type: ignore[override]
        if self._eqn not in self._found():
            raise UnverifiableError("its inputs were not seen, as in a branch not taken")
        operands, atoms = self._found()[self._eqn].inputs, self._eqn.invars
        return [_widened(local(np.asarray(operands[i]), atoms[i]), np.float32) for i in self._live]

    def forward(self, values: Sequence[Any]) -> list[Any]:
        return self._run(self._primal, values, self._avals)

    def backward(self, values: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
        # JAX's cotangents are the conjugates of gradients.
        arguments = [*values, *(each.conj() for each in upstream)]
        return [each.conj() for each in self._run(self._backward, arguments, [*self._avals, *self._results])]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with unguarded(), jax.default_matmul_precision("highest"):
            yield

    def _forward(self, *values: Any) -> list[Any]:
        """In a shard_map, the rule is judged as a function of the first device's values."""
        eqn, (given, devices) = silenced(self._eqn), self._found()[self._eqn]
        operands = with_copied_refs(given)
        for index, value in zip(self._live, values, strict=True):
            has_rows = np.ndim(given[index]) > value.ndim
            operands[index] = (
                jnp.concatenate([value[None], np.asarray(given[index])[1:]]) if has_rows else value
            )
        results = devices.operation(eqn, operands)(*operands) if devices else bind(eqn, operands)
        return [local(results[index], eqn.outvars[index]) for index in self._floats]

    def _primal(self, *values: Any) -> Any:
        """What a gradient call computes, which a rule may make differ from a plain call."""
        return jax.vjp(self._forward, *values)[0]

    def _backward(self, *arguments: Any) -> Sequence[Any]:
        count = len(self._live)
        gradients: Sequence[Any] = jax.vjp(self._forward, *arguments[:count])[1](list(arguments[count:]))
        return gradients

    def _run(self, function: Callable[..., Any], arguments: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
        if (
            all(given.dtype == aval.dtype for given, aval in zip(arguments, avals, strict=True))
            and not self.is_half
        ):
            return list(map(np.asarray, function(*map(jnp.asarray, arguments))))
        if function not in self._staged:
            self._staged[function] = jax.make_jaxpr(function)(
                *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals)
            )
        least = np.finfo(arguments[0].dtype).dtype
        with jax.enable_x64(True):
            return list(map(np.asarray, _run_widened(self._staged[function], arguments, least)))


def _run_widened(closed: Any, arguments: Sequence[Any], least: Any) -> list[Any]:
    """Evaluate a jaxpr with no float narrower than `least`."""
    jaxpr, constants = opened(closed)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    for eqn in jaxpr.eqns:
        operands = [_widened(operand, least) for operand in read(env, eqn.invars)]
        if body := called_body(eqn) or eqn.params.get("call_jaxpr"):
            results = _run_widened(body, operands, least)
        elif eqn.effects or "callback" in eqn.params or eqn.primitive.name in _UNWIDENED:
            raise NotImplementedError(f"{eqn.primitive} has a fixed precision.")
        else:
            params = {k: _wider(v, least) if isinstance(v, np.dtype) else v for k, v in eqn.params.items()}
            if "precision" in params:  # A product keeps the one that it was traced with.
                params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
            results = bind(eqn.replace(params=params), operands)
        env.update(zip(eqn.outvars, results, strict=True))
    return [_widened(result, least) for result in read(env, jaxpr.outvars)]


_UNWIDENED = (
    "scan",
    "while",
    "cond",
    "bitcast_convert_type",
    "pallas_call",
    "ffi_call",
    "custom_linear_solve",
)


def _wider(dtype: Any, least: Any) -> Any:
    if not jax.dtypes.issubdtype(dtype, np.inexact):
        return dtype
    return np.promote_types(dtype if dtype.itemsize >= 4 else np.float32, least)


def _widened(value: Any, least: Any) -> Any:
    dtype = value.dtype if hasattr(value, "dtype") else jax.typeof(value).dtype
    return (
        np.asarray(value).astype(_wider(dtype, least)) if jax.dtypes.issubdtype(dtype, np.inexact) else value
    )
