"""Putting JAX's answer about an edge into the terms of the graph."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradbridge.plugin import CutCause, Failure, Location, describe_error
from gradbridge_jax.jaxprs.program import CALLBACKS, CUSTOM_RULES
from gradbridge_jax.jaxprs.trees import is_inexact
from gradbridge_jax.tracing.rules import Answer, inputs_needed


class Reason(NamedTuple):
    cause: CutCause
    raises: bool = False
    """JAX raises even if no gradient arrives here."""
    detail: str | None = None
    hint: str | None = None


FLAT = Reason(
    "non_differentiable",
    False,
    "This derivative is exactly zero for every input, as the second derivative of a ReLU network is.",
    "use a smooth activation, such as tanh, softplus or a sine.",
)
WHILE_LOOP = Reason(
    "no_gradient_rule",
    False,
    "A while_loop, or a fori_loop with traced bounds, cannot be differentiated in reverse mode.",
    "use lax.scan or a fori_loop with Python bounds, or give the solver an implicit gradient with "
    "lax.custom_root or jax.custom_vjp.",
)
OUTSIDE_REF = Reason(
    "state_write",
    True,
    "The value is written to a Ref that was made outside the differentiated function, and JAX raises here.",
    "make the Ref inside the function, or write jax.lax.stop_gradient(value) if it is only a statistic.",
)
_CALLBACK = Reason(
    "left_framework",
    True,
    "The callback runs outside JAX, which cannot differentiate it and raises here.",
    "use jax.numpy, or wrap the callback in a jax.custom_vjp. To only log, use jax.debug.callback.",
)


def divergent_branch(location: Location | None) -> Failure:
    return Failure(
        "backward_failed",
        "cond",
        location,
        "Each device chooses its own branch here, and the gradient is summed over devices inside a branch. "
        "When they choose differently they wait for each other for ever, so it was not computed.",
        "before the cond, make the parameters vary: jax.lax.pcast(params, axis_name, to='varying').",
    )


def malformed_rule(error: Exception, location: Location | None) -> Failure:
    hint = (
        "mend the custom rule. The fwd of a custom_vjp returns (result, residuals), and the rule of a "
        "custom_jvp returns (result, tangent), both in the result's shape."
    )
    return Failure("backward_failed", None, location, f"A custom rule raises {describe_error(error)}", hint)


def conversion(op: str) -> Reason:
    """For `np.asarray`, `float` and the like, which refuse a value that is being differentiated."""
    return Reason(
        "left_framework",
        True,
        f"{op} needs a concrete value, but under jax.grad it gets a tracer, and JAX raises here.",
        "use jax.numpy in place of NumPy or math. To only log the value, use jax.debug.print or return it "
        "as the aux value.",
    )


def reason_for(eqn: Any, op: str | None, answer: Answer, source: int, output: int | None) -> Reason | None:
    """Why an output sends no gradient to an input. None if its value does not depend on that input."""
    name = eqn.primitive.name
    if answer.refusal:
        detail = f"JAX cannot differentiate {op} in reverse mode ({answer.refusal})"
        return _CALLBACK if name in CALLBACKS else Reason("no_gradient_rule", False, detail)
    if output is None:
        return None
    is_float = is_inexact(eqn.outvars[output].aval)
    if name in CUSTOM_RULES:
        if not _is_computed_from(eqn, source, output):
            return None
        if is_float:
            detail = f"The custom rule of {op} returns no gradient for this input."
            return Reason("stop_gradient", False, detail, "return its derivative from the rule.")
    elif name == "stop_gradient":
        return Reason("stop_gradient")
    # Operations that take several arrays at once keep them apart, but sorting moves each by the keys.
    elif is_float and answer.outputs and name != "sort":
        return None
    return Reason("non_differentiable")


def _is_computed_from(eqn: Any, source: int, output: int) -> bool:
    if "call_jaxpr" not in eqn.params:
        return True
    chosen = [index == output for index in range(len(eqn.outvars))]
    return inputs_needed(eqn.params["call_jaxpr"].jaxpr, chosen)[source]
