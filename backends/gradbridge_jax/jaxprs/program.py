"""A traced loss as a list of JAX equations, which can be run again without the user's function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, Literal, Primitive, jaxprs_in_params

from gradbridge_jax import internals, recognition

ESCAPE = Primitive("escape")
"""Marks a value that went to Python or NumPy. It is recorded and never run."""

CALLBACKS = ("pure_callback", "io_callback")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "remat2", "call", "closed_call", "eval_jaxpr")


class Program(NamedTuple):
    names: Sequence[str]
    """The names of the trainable parameters."""
    inputs: Sequence[Any]
    """A variable for each name, then one for each array that the loss found elsewhere."""
    eqns: Sequence[Any]
    terms: Mapping[str, Any]
    outputs: Sequence[Any] = ()
    """The results of a function that is no loss. They stand in for the terms, weighted by cotangents."""
    blind: str | None = None
    """Why operations are missing."""

    def evaluate(self, values: Sequence[Any]) -> list[Any]:
        """The value of each term."""
        return evaluate(self.eqns, dict(zip(self.inputs, values, strict=True)), list(self.terms.values()))


def evaluate(eqns: Sequence[Any], env: dict[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    last_reader = {var: eqn for eqn in eqns for var in variables(eqn.invars)}
    last_reader.update(dict.fromkeys(variables(outputs)))
    for eqn in eqns:
        if eqn.primitive is not ESCAPE:
            env.update(zip(eqn.outvars, apply(eqn, read(env, eqn.invars)), strict=True))
        for var in variables(eqn.invars):
            if last_reader[var] is eqn:
                env.pop(var, None)
    return read(env, outputs)


def apply(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Run one equation in the context in which it was traced."""
    with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
        return bind(eqn, operands)


def bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    result = eqn.primitive.bind(*operands, **internals.bind_params(eqn))
    return list(result) if eqn.primitive.multiple_results else [result]


def read(env: Mapping[Any, Any], atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if type(atom) is Literal else env[atom] for atom in atoms]


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if type(atom) is not Literal]


def with_copied_refs(values: Iterable[Any]) -> list[Any]:
    return [jax.new_ref(value[...]) if recognition.is_ref(value) else value for value in values]


def is_mutable(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def called_body(eqn: Any) -> Any:
    """The jaxpr that an equation merely calls, or None if it does more than that."""
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")) if eqn.primitive.name in _CALLS else None


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether it comes closed or not."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def nested_equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """The equations, and those in the bodies of their calls, loops and branches."""
    pending, seen = [eqns], set()
    while pending:
        for eqn in pending.pop():
            yield eqn
            for body in jaxprs_in_params(eqn.params):
                if id(body) not in seen:
                    seen.add(id(body))
                    pending.append(body.eqns)


def silenced(eqn: Any) -> Any:
    """The equation without what only prints or logs, at any depth. None if it does nothing else."""
    if _only_logs(eqn):
        return None
    if not any(map(_only_logs, nested_equations([eqn]))):
        return eqn
    return eqn.replace(params={key: _silenced_setting(value) for key, value in eqn.params.items()})


def _only_logs(eqn: Any) -> bool:
    return not eqn.outvars and not any(map(is_mutable, eqn.invars))


def _silenced_setting(value: Any) -> Any:
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[quiet for eqn in value.eqns if (quiet := silenced(eqn)) is not None])
    if hasattr(value, "jaxpr") and hasattr(value, "consts"):
        return value.replace(jaxpr=_silenced_setting(value.jaxpr))
    return tuple(map(_silenced_setting, value)) if type(value) is tuple else value
