"""The values at the taps of a compiled step, computed by a second program beside the step's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from gradbridge_jax import internals
from gradbridge_jax.jaxprs.devices import Devices
from gradbridge_jax.jaxprs.program import (
    apply,
    called_body,
    nested_equations,
    opened,
    read,
    silenced,
    variables,
    with_copied_refs,
)
from gradbridge_jax.watching.observer import calls_user_code
from gradbridge_jax.watching.taps import TAP, GradientCall, Reading, Sample

MAX_ITERATIONS = 10
"""Of a scan that holds a gradient call, only the first few are computed."""

_CALLS_BACK = (
    "A jitted step holds a callback, which is not run a second time while watching, so only its structure "
    "was read. With --eager its values are read too."
)

_Extract = Callable[[Reading], Sequence[Any]]


class _Body(NamedTuple):
    constvars: Sequence[Any]
    invars: Sequence[Any]
    outvars: Sequence[Any]
    eqns: Sequence[Any]


class _Rows(NamedTuple):
    """What was extracted at one tap, with a leading axis for the iterations and devices that reach it."""

    is_reached: Any
    values: Sequence[Any]


def note_discarded_gradients(jaxpr: Any) -> None:
    """A step that reads some gradients and drops the others does not mean to train those parameters."""
    if taps := [eqn for eqn in jaxpr.eqns if eqn.primitive is TAP]:
        used = {
            *variables(jaxpr.outvars),
            *(v for e in jaxpr.eqns if e.primitive is not TAP for v in variables(e.invars)),
        }
        for eqn in taps:
            site = eqn.params["site"]
            gradients = Reading(site, eqn.invars).gradients
            dropped = frozenset(i for i, var in enumerate(gradients) if variables([var]) and var not in used)
            site.discarded = dropped if len(dropped) < len(gradients) else frozenset()
    for eqn in jaxpr.eqns:
        for body in _bodies(eqn) if taps_in([eqn]) else ():
            note_discarded_gradients(body)


class Tap(NamedTuple):
    eqn: Any
    shard_map: Any
    """The one around it, if any."""
    is_in_while: bool


def taps_in(eqns: Sequence[Any], shard_map: Any = None, is_in_while: bool = False) -> list[Tap]:
    """In the order in which `_Collector` meets them."""
    found = []
    for eqn in eqns if any(each.primitive is TAP for each in nested_equations(eqns)) else ():
        name = eqn.primitive.name
        if eqn.primitive is TAP:
            found.append(Tap(eqn, shard_map, is_in_while))
        for body in _bodies(eqn):
            found += taps_in(
                body.eqns, eqn if name == "shard_map" else shard_map, is_in_while or name == "while"
            )
    return found


def _bodies(eqn: Any) -> list[Any]:
    """The bodies in which a tap can be followed."""
    if eqn.primitive.name == "while":
        return [eqn.params["body_jaxpr"].jaxpr]
    is_followed = called_body(eqn) or eqn.primitive.name in ("scan", "cond", "shard_map")
    return list(jaxprs_in_params(eqn.params)) if is_followed else []


class Shadow:
    def __init__(self, closed: Any, taps: Sequence[Tap]) -> None:
        self._taps = taps
        self.sites: list[GradientCall] = [tap.eqn.params["site"] for tap in taps]
        self.obstacle = _CALLS_BACK if calls_user_code(list(nested_equations(closed.jaxpr.eqns))) else None
        """Why it cannot be run."""
        note_discarded_gradients(closed.jaxpr)
        # The jaxpr itself is not held, since it is the weak key under which this is kept.
        jaxpr = closed.jaxpr
        body = _Body((), [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
        self._constants = closed.consts
        self._summaries = jax.jit(partial(_collect, body, lambda r: [jnp.stack(r.summary())]))
        # Only a batch is searched for its NaN in the gradients themselves. Otherwise their norms will do.
        self._operands = jax.jit(partial(_collect, body, lambda r: r.operands if r.batch_axes else r.inputs))
        self._glimpses = jax.jit(partial(_collect, body, Reading.glimpses))

    def summaries(self, inputs: Sequence[Any], may_try: Callable[[GradientCall], bool]) -> list[Any]:
        """For each site the mean loss and each norm's root mean square, or None if it was not reached.

        A line search or a sampler tries points in a while loop, and rejects those that give a NaN. These are
        left out at the sites for which `may_try` holds.
        """
        found = []
        measured = jax.device_get(self._run(self._summaries, inputs))
        for tap, site, (is_reached, (rows,)) in zip(self._taps, self.sites, measured, strict=True):
            rows = rows[is_reached].astype(np.float64)
            if tap.is_in_while and may_try(site):
                rows = rows[np.isfinite(rows).all(1)]
            with np.errstate(all="ignore"):
                found.append([rows[:, 0].mean(), *np.sqrt((rows[:, 1:] ** 2).mean(0))] if len(rows) else None)
        return found

    def glimpses(self, inputs: Sequence[Any], index: int) -> list[Any]:
        is_reached, values = jax.device_get(self._run(self._glimpses, inputs)[index])
        return [rows[is_reached][0] for rows in values]

    def sample(self, inputs: Sequence[Any], index: int) -> Sample:
        """The inputs of one site's program, from the iteration or the devices that reach its tap."""
        (tap, shard_map, _), site = self._taps[index], self.sites[index]
        is_reached, (summaries,) = jax.device_get(self._run(self._summaries, inputs)[index])
        operands = [] if tap.params["batch_axes"] else list(summaries.T)
        operands += jax.device_get(self._run(self._operands, inputs)[index].values)
        if not is_reached.all():
            operands = [operand[is_reached] for operand in operands]
        reading = Reading(site, operands, ((0,) * len(operands), *tap.params["batch_axes"]))
        if shard_map is None:
            return reading.sample()
        devices = Devices(shard_map)
        if site.program is None or tap.params["batch_axes"] or len(operands[0]) != devices.count:
            return Sample(())
        return Sample(list(map(devices.from_rows, reading.inputs, site.program.inputs)), devices)

    def _run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        return function(with_copied_refs([*self._constants, *inputs]))


def _collect(body: _Body, extract: _Extract, inputs: Sequence[Any]) -> list[_Rows]:
    return _Collector(extract, MAX_ITERATIONS).run(body, inputs)[1]


class _Collector:
    """Traces a jaxpr again. What the taps do not need, such as the optimizer, is dropped by the compiler."""

    def __init__(self, extract: _Extract, iterations: int) -> None:
        self._extract, self._iterations = extract, iterations

    def run(self, body: Any, inputs: Sequence[Any]) -> tuple[list[Any], list[_Rows]]:
        jaxpr, constants = opened(body)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        found: list[_Rows] = []
        for eqn in jaxpr.eqns:
            operands = read(env, eqn.invars)
            if eqn.primitive is TAP:
                values = self._extract(Reading(eqn.params["site"], operands, eqn.params["batch_axes"]))
                found.append(_Rows(jnp.ones(1, bool), [jnp.expand_dims(value, 0) for value in values]))
            elif _bodies(eqn) and taps_in([eqn]):
                found += self._descend(eqn, with_copied_refs(operands))
            if (quiet := silenced(eqn)) is not None:
                env.update(zip(eqn.outvars, apply(quiet, operands), strict=True))
        return read(env, jaxpr.outvars), found

    def _descend(self, eqn: Any, operands: list[Any]) -> list[_Rows]:
        follow = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        with eqn.ctx.manager:
            if eqn.primitive.name in follow:
                return follow[eqn.primitive.name](eqn, operands)
            return self.run(called_body(eqn), operands)[1]

    def _scan(self, eqn: Any, operands: list[Any]) -> list[_Rows]:
        params, inner = eqn.params, _Collector(self._extract, 1)
        first, count = internals.scan_layout(eqn)
        length = min(params["length"], self._iterations)
        start = params["length"] - length if params["reverse"] else 0
        sequences = [jax.lax.slice_in_dim(each, start, start + length) for each in operands[first + count :]]

        def iteration(carries: list[Any], members: list[Any]) -> tuple[list[Any], list[_Rows]]:
            results, found = inner.run(params["jaxpr"], [*operands[:first], *carries, *members])
            return results[:count], found

        _, found = jax.lax.scan(
            iteration, operands[first : first + count], sequences, length, params["reverse"]
        )
        merged: list[_Rows] = jax.tree.map(lambda v: v.reshape(math.prod(v.shape[:2]), *v.shape[2:]), found)
        return merged

    def _while(self, eqn: Any, operands: list[Any]) -> list[_Rows]:
        params = eqn.params
        split, first = params["cond_nconsts"], params["body_nconsts"]
        (goes_on,), _ = self.run(params["cond_jaxpr"], [*operands[:split], *operands[split + first :]])
        return _only_if(goes_on.any(), self.run(params["body_jaxpr"], operands[split:])[1])

    def _cond(self, eqn: Any, operands: list[Any]) -> list[_Rows]:
        return [
            rows
            for index, branch in enumerate(eqn.params["branches"])
            for rows in _only_if(operands[0] == index, self.run(branch, operands[1:])[1])
        ]

    def _shard_map(self, eqn: Any, operands: list[Any]) -> list[_Rows]:
        def on_each_device(*shards: Any) -> list[_Rows]:
            return self.run(eqn.params["jaxpr"], shards)[1]

        found: list[_Rows] = Devices(eqn).stacking(on_each_device)(*operands)
        return found


def _only_if(condition: Any, found: list[_Rows]) -> list[_Rows]:
    return [rows._replace(is_reached=rows.is_reached & condition) for rows in found]
