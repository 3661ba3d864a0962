"""Tracing a jaxpr again, so that it writes what passes through chosen gradient calls into a log."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradbridge_jax import internals
from gradbridge_jax.jaxprs.devices import Devices
from gradbridge_jax.jaxprs.program import apply, called_body, opened, read, silenced
from gradbridge_jax.measuring import whole
from gradbridge_jax.watching.taps import TAP, Reading, bodies, steps_in

Extract = Callable[[Reading], Any]
"""A function that picks from a reading the arrays to collect, as a pytree."""


class Tap(NamedTuple):
    eqn: Any
    shard_map: Any
    """The shard_map around the tap, if any."""
    is_in_while: bool


def taps_in(eqns: Sequence[Any], shard_map: Any = None, is_in_while: bool = False) -> list[Tap]:
    found = []
    for eqn in eqns:
        name = eqn.primitive.name
        if eqn.primitive is TAP:
            found.append(Tap(eqn, shard_map, is_in_while))
        for body in bodies(eqn):
            found += taps_in(
                body.eqns, eqn if name == "shard_map" else shard_map, is_in_while or name == "while"
            )
    return found


class Table(NamedTuple):
    """Each array has a row for each device, and in it a slot for each wanted step and one for all others."""

    taps: Any
    """Which tap has filled the slot, or -1."""
    is_nonfinite: Any
    columns: dict[str, Any]
    """The extracted values, joined by dtype, since XLA is slow to compile a loop with many arrays."""


Log = dict[int, Table]


class Layout:
    """Where each tap writes. Taps that extract values of the same shapes share a table."""

    def __init__(self, taps: Sequence[Tap], extract: Extract) -> None:
        self.taps, self.extract = taps, extract
        self.numbers = {tap.eqn: number for number, tap in enumerate(taps)}
        self.tables: dict[Any, int] = {}
        self._forms: list[tuple[Any, tuple[Any, ...], Any]] = []
        for tap in taps:
            avals = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in tap.eqn.invars]
            shapes = jax.eval_shape(lambda values, eqn=tap.eqn: extract(reading_at(eqn, values)), avals)
            leaves, structure = jax.tree.flatten(shapes)
            form = (structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), tap.shard_map)
            if form not in self._forms:
                self._forms.append(form)
            self.tables[tap.eqn] = self._forms.index(form)

    def empty(self, slots: int) -> Log:
        log = {}
        for number, (_, leaves, shard_map) in enumerate(self._forms):
            rows = (Devices(shard_map).count if shard_map else 1, slots + 1)
            columns = {
                str(dtype): jnp.zeros((*rows, sum(math.prod(s) for s, d in leaves if d == dtype)), dtype)
                for dtype in {dtype for _, dtype in leaves}
            }
            log[number] = Table(jnp.full(rows, -1, jnp.int32), jnp.zeros(rows, bool), columns)
        return log

    def find(self, log: Log, slot: int) -> tuple[Tap, Any] | None:
        """In a log on the host, the tap that filled a slot, and its values by the devices that reached it."""
        for number, table in log.items():
            if (tap := table.taps[:, slot].max()) >= 0:
                structure, leaves, _ = self._forms[number]
                rows = {key: each[table.taps[:, slot] == tap, slot] for key, each in table.columns.items()}
                starts, values = dict.fromkeys(rows, 0), []
                for shape, dtype in leaves:
                    key, size = str(dtype), math.prod(shape)
                    values.append(
                        rows[key][:, starts[key] : starts[key] + size].reshape(len(rows[key]), *shape)
                    )
                    starts[key] += size
                return self.taps[tap], structure.unflatten(values)
        return None


def reading_at(eqn: Any, operands: Sequence[Any]) -> Reading:
    return Reading(eqn.params["site"], operands, eqn.params["batch_axes"])


class Collector:
    """What the taps do not need, such as the last update, is dropped by the compiler."""

    def __init__(self, layout: Layout, wanted: Any, seeks_nan: Any) -> None:
        """`wanted` are indices of gradient calls in rising order, of which the last may repeat.

        Of the turns of a while loop it takes the first, or with `seeks_nan` the first that is not finite.
        """
        self._layout, self._wanted, self._seeks_nan = layout, wanted, seeks_nan
        self._originals: dict[int, tuple[Any, Any]] = {}

    def run(self, body: Any, inputs: Sequence[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        """`index` is that of the body's first gradient call."""
        jaxpr, constants = opened(body)
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
        for eqn in jaxpr.eqns:
            operands, steps = read(env, eqn.invars), steps_in([eqn])
            results: Sequence[Any] = ()
            if eqn.primitive is TAP:
                log = self._write(eqn, operands, index, log) if eqn in self._layout.tables else log
            elif steps:
                with eqn.ctx.manager:
                    results, log = self._descend(eqn, operands, index, log)
            elif (quiet := silenced(eqn)) is not None:
                results = apply(quiet, operands)
                if eqn.primitive.name == "convert_element_type" and jnp.issubdtype(
                    eqn.invars[0].aval.dtype, jnp.floating
                ):
                    self._originals[id(results[0])] = results[0], operands[0]
            env.update(zip(eqn.outvars, results, strict=True))
            index = index + steps if steps else index
        return read(env, jaxpr.outvars), log

    def _write(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> Log:
        layout, wanted = self._layout, self._wanted
        number, table = layout.numbers[eqn], log[layout.tables[eqn]]
        reading = reading_at(eqn, operands)
        originals = [self._originals.get(id(w), (w, w))[1] for w in reading.weights]
        slot = jnp.searchsorted(wanted, index, method="scan_unrolled")
        is_taken, is_nonfinite = wanted[jnp.minimum(slot, len(wanted) - 1)] == index, jnp.bool(False)
        if layout.taps[number].is_in_while:
            is_nonfinite = ~jnp.stack(
                [jnp.isfinite(v).all() for v in (operands[0], *reading.gradients)]
            ).all()
            is_taken &= (table.taps[0, slot] < 0) | (
                self._seeks_nan & is_nonfinite & ~table.is_nonfinite[0, slot]
            )
        slot = jnp.where(is_taken, slot, len(wanted))
        parts: dict[str, list[Any]] = {}
        for leaf in jax.tree.leaves(layout.extract(reading._replace(originals=originals))):
            array = whole(jnp.asarray(leaf))
            parts.setdefault(str(array.dtype), []).append(array.ravel())
        entry = Table(
            jnp.int32(number), is_nonfinite, {key: jnp.concatenate(each) for key, each in parts.items()}
        )

        def put(column: Any, value: Any) -> Any:
            return jax.lax.dynamic_update_slice_in_dim(column, value[None, None], slot, 1)

        return {**log, layout.tables[eqn]: jax.tree.map(put, table, entry)}

    def _descend(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        follow = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
        if eqn.primitive.name in follow:
            return follow[eqn.primitive.name](eqn, operands, index, log)
        return self.run(called_body(eqn), operands, index, log)

    def _scan(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        """Run a scan, and end it after the last wanted step."""
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        (first, count), stride = internals.scan_layout(eqn), steps_in(body.eqns)

        def turn(number: Any, state: tuple[Any, Any, Log]) -> tuple[Any, Any, Log]:
            carries, stacks, log = state
            row = length - 1 - number if eqn.params["reverse"] else number
            members = [
                jax.lax.dynamic_index_in_dim(v, row, keepdims=False) for v in operands[first + count :]
            ]
            results, log = self.run(
                body, [*operands[:first], *carries, *members], index + number * stride, log
            )
            pairs = zip(stacks, results[count:], strict=True)
            return results[:count], [jax.lax.dynamic_update_index_in_dim(s, r, row, 0) for s, r in pairs], log

        turns = jnp.clip((self._wanted[-1] - index) // stride + 1, 0, length)
        stacks = [_zeros_for(var.aval) for var in eqn.outvars[count:]]
        carries, stacks, log = jax.lax.fori_loop(
            jnp.int32(0), turns, turn, (operands[first : first + count], stacks, log)
        )
        return [*carries, *stacks], log

    def _while(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        params = eqn.params
        split = params["cond_nconsts"]
        first = split + params["body_nconsts"]

        def goes_on(carries: list[Any]) -> Any:
            return jnp.asarray(self.run(params["cond_jaxpr"], [*operands[:split], *carries], index, {})[0][0])

        def turn(state: tuple[Any, Log]) -> tuple[Any, Log]:
            carries, log = state
            results, log = self.run(params["body_jaxpr"], [*operands[split:first], *carries], index, log)
            if params["cond_jaxpr"].out_avals[0].ndim:  # Under vmap, the members that have ended stand still.
                going = goes_on(carries)
                masks = (jax.lax.broadcast_in_dim(going, c.shape, range(going.ndim)) for c in carries)
                results = list(map(jax.lax.select, masks, results, carries))
            return results, log

        found: tuple[list[Any], Log] = jax.lax.while_loop(
            lambda s: goes_on(s[0]).any(), turn, (operands[first:], log)
        )
        return found

    def _cond(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        branches = [
            lambda log, body=body: self.run(body, operands[1:], index, log) for body in eqn.params["branches"]
        ]
        found: tuple[list[Any], Log] = jax.lax.switch(operands[0], branches, log)
        return found

    def _shard_map(self, eqn: Any, operands: list[Any], index: Any, log: Log) -> tuple[list[Any], Log]:
        def on_each_device(part: Log, *shards: Any) -> tuple[list[Any], Log]:
            return self.run(eqn.params["jaxpr"], shards, index, part)

        tables = self._layout.tables
        part = {tables[tap.eqn]: log[tables[tap.eqn]] for tap in taps_in([eqn]) if tap.eqn in tables}
        results, part = Devices(eqn).beside_rows(on_each_device, part, operands)
        return results, {**log, **part}


def _zeros_for(aval: Any) -> Any:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return jnp.zeros(aval.shape, aval.dtype)
    return jax.interpreters.ad.zeros_like_aval(aval)
