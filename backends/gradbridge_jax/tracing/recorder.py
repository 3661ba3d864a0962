"""Noting down the operations of a function while they run as they would without us."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend import core, source_info_util

from gradbridge import GraphTooLargeError
from gradbridge.plugin import Graph, describe_error, log_fallback
from gradbridge_jax.jaxprs.program import ESCAPE, Program, apply, read, variables
from gradbridge_jax.tracing.rules import is_refusal


class Recorder(jax.core.Trace):
    """Hands every operation to the trace beneath it, and knows values by their identity."""

    def __init__(self, is_guest: bool = False) -> None:
        """A guest in the script's own pass never raises, even when the pass is too long."""
        super().__init__()
        self._is_guest, self._counted = is_guest, Graph()
        self.blind: str | None = None
        """Says what could not be recorded."""
        self.is_full = False
        self.requires_low = False
        self.parent_trace = core.find_top_trace(())
        self.inputs: list[Any] = []
        self.values: list[Any] = []
        """The value of each input."""
        self.eqns: list[Any] = []
        self._known: dict[int, tuple[Any, Any]] = {}
        self._running: tuple[Any, Sequence[Any], Any, Any] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with core.set_current_trace(self):
            yield

    def program(self, names: Sequence[str], terms: Mapping[str, Any], outputs: Sequence[Any] = ()) -> Program:
        """What was recorded. `names` belong to the first inputs."""
        ends = {name: self.atom(term) for name, term in terms.items()}
        return Program(names, self.inputs, self.eqns, ends, list(map(self.atom, outputs)), self.blind)

    def forget(self) -> None:
        """Let go of the values that were computed."""
        self._known.clear()
        self._running = None

    def add_input(self, value: Any) -> Any:
        var = self._remember(value)
        self.inputs.append(var)
        self.values.append(value)
        return var

    def atom(self, value: Any) -> Any:
        if (var := self.variable_of(value)) is not None:
            return var
        aval = jax.typeof(value)
        is_literal = not isinstance(value, (jax.core.Tracer, jax.Array, jax.Ref)) and aval.shape == ()
        return core.Literal(value, aval) if is_literal else self.add_input(value)

    def variable_of(self, value: Any) -> Any:
        return self._known.get(id(value), (None,))[0]

    def note_escape(self, value: Any, op: str, refused: bool = False) -> None:
        """`refused` says that JAX raises on this conversion if the value carries a gradient."""
        self._note(ESCAPE, [self.atom(value)], [], {"op": op, "refused": refused})

    def note_unread_arrays(self, returned: Iterable[Any]) -> None:
        """Under eager grad a result with no gradient is a plain array, which Python may have read unseen."""
        read_vars = {*map(self.variable_of, returned), *(v for e in self.eqns for v in variables(e.invars))}
        for var, value in list(self._known.values()):
            if var not in read_vars and not isinstance(value, jax.core.Tracer):
                self.note_escape(value, "Python")

    def note_failed_operation(self, error: Exception) -> None:
        """Add the operation that JAX has just refused to differentiate, as if it had run."""
        if is_refusal(error) and self._running is not None and "subfuns" not in self._running[2]:
            primitive, operands, params, source = self._running
            atoms = list(map(self.atom, operands))
            avals = primitive.abstract_eval(*(atom.aval for atom in atoms), **params)[0]
            outputs = [core.Var(aval) for aval in (avals if primitive.multiple_results else [avals])]
            self.eqns.append(core.new_jaxpr_eqn(atoms, outputs, primitive, params, core.no_effects, source))

    def running_operands(self) -> list[Any] | None:
        """The variables that go into the operation which has not returned, if there is one."""
        return None if self._running is None else list(map(self.variable_of, self._running[1]))

    def run(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        """Compute one operation."""
        avals = [jax.typeof(operand) for operand in operands]
        result = primitive.bind_with_trace(self.parent_trace, tuple(operands), avals, dict(params))
        return list(result) if primitive.multiple_results else [result]

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any, /) -> Any:
        self._running = (primitive, operands, params, source_info_util.current())
        results = self.run(primitive, operands, params)
        self._note_operation(primitive, operands, results, params)
        self._running = None
        return results if primitive.multiple_results else results[0]

    def process_custom_jvp_call(
        self, primitive: Any, fun: Any, jvp: Any, operands: Any, /, **rest: Any
    ) -> Any:
        return self.process_primitive(primitive, operands, {"subfuns": (fun, jvp), **rest})

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, operands: Any, /, **rest: Any
    ) -> Any:
        return self.process_primitive(primitive, operands, {"subfuns": (fun, fwd, bwd), **rest})

    def process_call(self, primitive: Any, function: Any, operands: Any, params: Any, /) -> Any:
        with self.active():
            return function.call_wrapped(*operands)

    def process_shard_map(self, primitive: Any, function: Any, operands: Any, **params: Any) -> Any:
        trees = []

        def mapped(*arrays: Any) -> list[Any]:
            trees.append(primitive.bind(*arrays, subfuns=(function,), **params))
            return list(trees[0])

        results = self._run_staged(mapped, operands)
        return trees[0].update(results)

    def stage_value(self, value: Any) -> Any:
        if self.variable_of(value) is not None:
            return value
        return self.parent_trace.stage_value(value)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)

    def _run_staged(self, function: Callable[..., list[Any]], operands: Sequence[Any]) -> list[Any]:
        """A body that runs under a trace of its own is out of sight, unless it is made a jaxpr first."""
        closed = jax.make_jaxpr(function)(*operands)
        jaxpr = closed.jaxpr
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True))
        for eqn in jaxpr.eqns:
            inputs = read(env, eqn.invars)
            results = self.run_equation(eqn, inputs)
            self._note_operation(eqn.primitive, inputs, results, eqn.params)
            env.update(zip(eqn.outvars, results, strict=True))
        return read(env, jaxpr.outvars)

    def run_equation(self, eqn: Any, operands: Sequence[Any]) -> list[Any]:
        with core.set_current_trace(self.parent_trace):
            return apply(eqn, operands)

    def _note_operation(
        self, primitive: Any, operands: Sequence[Any], results: Sequence[Any], params: Any
    ) -> None:
        if self.is_full:
            return
        try:
            self._counted.add("")
            atoms = list(map(self.atom, operands))
            # An operation may hand back its own operand, which then keeps its variable.
            self._note(primitive, atoms, [self._remember(result, keep=True) for result in results], params)
        except Exception as error:
            if not self._is_guest:
                raise
            log_fallback(f"{primitive} is left out of the record")
            self.blind = f"An operation ({primitive}) could not be recorded: {describe_error(error)}"
            if isinstance(error, GraphTooLargeError):
                self.is_full = True
                self.eqns.clear()
                self.forget()

    def _remember(self, value: Any, keep: bool = False) -> Any:
        var = core.Var(jax.typeof(value))
        if not keep or id(value) not in self._known:
            self._known[id(value)] = (var, value)  # Holding the value keeps its id from being reused.
        return var

    def _note(self, primitive: Any, inputs: list[Any], outputs: list[Any], params: Any) -> None:
        source = source_info_util.current()
        self.eqns.append(core.new_jaxpr_eqn(inputs, outputs, primitive, params, core.no_effects, source))
