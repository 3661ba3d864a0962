"""Finding the factor by which a loss scaler has multiplied a loss."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from jax.extend.core import Literal

from gradbridge_jax.jaxprs.program import Program, nested_equations
from gradbridge_jax.tracing.places import Place, Places

_SCALER = re.compile(r"(loss|dynamic)_?scal|scale_loss", re.IGNORECASE)


class Factor(NamedTuple):
    """The last operation of a loss multiplies it by this scalar, in float16 training or in a scaler."""

    position: int | None
    """Among the inputs of the program."""
    constant: float | None
    is_declared: bool
    """A scaler applies it, such as that of Flax, JMP or Keras."""


def factor_of(program: Program) -> Factor | None:
    producers = {var: eqn for eqn in program.eqns for var in eqn.outvars}

    def uncast(atom: Any) -> tuple[Any, Any]:
        while (eqn := None if type(atom) is Literal else producers.get(atom)) is not None:
            if eqn.primitive.name not in ("convert_element_type", "copy"):
                break
            atom = eqn.invars[0]
        return atom, eqn

    _, eqn = uncast(next(iter(program.terms.values())))
    if eqn is None or eqn.params.get("name", eqn.primitive.name) not in ("mul", "multiply"):
        return None
    others = program.inputs[len(program.names) :]
    atoms = [uncast(atom)[0] for atom in eqn.invars]
    found = [a for a in atoms if a.aval.shape == () and (type(a) is Literal or a in others)]
    if len(found) != 1:
        return None
    if not (is_declared := _is_in_scaler(eqn)):
        outputs = (var.aval for each in nested_equations(program.eqns) for var in each.outvars)
        if not any(getattr(aval, "dtype", None) == "float16" for aval in outputs):
            return None
    if type(found[0]) is Literal:
        return Factor(None, float(found[0].val), is_declared)
    return Factor(program.inputs.index(found[0]), None, is_declared)


def _is_in_scaler(eqn: Any) -> bool:
    """Whether the library function that multiplies, or its module, is named for scaling a loss."""
    location = Places().of(eqn, Place()).location
    frame = location and location.library
    return frame is not None and bool(_SCALER.search(f"{os.path.basename(frame.file)} {frame.function}"))
