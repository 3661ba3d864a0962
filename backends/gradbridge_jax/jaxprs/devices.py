"""Running the body of a `shard_map` one operation at a time, each in a `shard_map` of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradbridge_jax import internals
from gradbridge_jax.jaxprs.program import apply


class Devices:
    """Between operations, a value that differs by device is held with a leading axis of devices."""

    def __init__(self, shard_map: Any) -> None:
        self._params = shard_map.params
        mesh = self._params["mesh"]
        # JAX 0.10.0 has the second name.
        manual = self._params.get("newly_manual_axes", self._params.get("manual_axes"))
        self.axes = tuple(name for name in mesh.axis_names if name in manual)
        self.count = math.prod(mesh.shape[name] for name in self.axes)
        self._operations: dict[object, Callable[..., Any]] = {}

    def _mapped(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        return jax.shard_map(
            function,
            mesh=self._params["mesh"],
            in_specs=tuple(in_specs),
            out_specs=out_specs,
            axis_names=set(self.axes),
            check_vma=self._params["check_vma"],
        )

    def beside_rows(self, function: Callable[..., Any], rows: Any, operands: Sequence[Any]) -> Any:
        """Run `function(rows, *operands) -> (results, rows)` as the body. Each device gets one row."""
        params, spec = self._params, jax.P(self.axes)
        mapped = self._mapped(function, [spec, *params["in_specs"]], (list(params["out_specs"]), spec))
        if not params["mesh"].explicit_axes:
            return mapped(rows, *operands)
        results, rows = mapped(jax.reshard(rows, jax.NamedSharding(params["mesh"], spec)), *operands)
        return results, jax.reshard(rows, jax.NamedSharding(params["mesh"], jax.P()))

    def entry(self, index: int) -> Any:
        """The function that turns one operand of the shard_map into the value that its body sees."""
        var = self._params["jaxpr"].invars[index]
        in_specs = [self._params["in_specs"][index]]
        return jax.jit(self._mapped(lambda shard: [self._held(shard, var)], in_specs, [self._spec(var)]))

    def exit(self, index: int, held: Any) -> Any:
        """The function that turns one result of the body into the result of the shard_map."""
        var = self._params["jaxpr"].outvars[index]
        in_specs, out_specs = [self._spec(var, held)], [self._params["out_specs"][index]]
        return jax.jit(self._mapped(lambda value: [local(value, var)], in_specs, out_specs))

    def operation(self, eqn: Any, operands: Sequence[Any]) -> Any:
        def on_each_device(*values: Any) -> list[Any]:
            results = apply(eqn, list(map(local, values, eqn.invars)))
            return list(map(self._held, results, eqn.outvars))

        in_specs = tuple(map(self._spec, eqn.invars, operands))
        key = (eqn.primitive, *eqn.params.items(), *(var.aval for var in eqn.invars), in_specs)
        if key not in self._operations:
            out_specs = list(map(self._spec, eqn.outvars))
            self._operations[key] = jax.jit(self._mapped(on_each_device, in_specs, out_specs))
        return self._operations[key]

    def from_rows(self, rows: Any, var: Any) -> Any:
        """The held form of a value that is given with one row for each device."""
        sizes = [self._params["mesh"].shape[name] for name in self.axes]
        varying = self._varying(var)
        rows = rows.reshape(*sizes, *rows.shape[1:])
        kept = rows[tuple(slice(None) if name in varying else 0 for name in self.axes)]
        return kept.reshape(-1, *var.aval.shape) if varying else kept

    def _varying(self, var: Any) -> tuple[str, ...]:
        varying = internals.varying_axes(var.aval) if self._params["check_vma"] else self.axes
        return tuple(name for name in self.axes if name in varying)

    def _spec(self, var: Any, held: Any = None) -> Any:
        is_literal = held is not None and jnp.ndim(held) == var.aval.ndim
        return jax.P(self._varying(var)) if self._varying(var) and not is_literal else jax.P()

    def _held(self, value: Any, var: Any) -> Any:
        return jnp.expand_dims(value, 0) if self._varying(var) else value


def local(held: Any, var: Any) -> Any:
    return held if jnp.ndim(held) == var.aval.ndim else held[0]
