"""`value_and_grad`: JAX's own, plus the knowledge of which zeros stand for a missing gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

import gradbridge
from gradbridge.plugin import TOTAL, Differentiation, Problem, swallowed
from gradbridge_jax import internals
from gradbridge_jax.guards import unguarded
from gradbridge_jax.losses import split, sum_of
from gradbridge_jax.measuring import in_device_memory, of_each
from gradbridge_jax.parameters import Model
from gradbridge_jax.restructuring import Restructure
from gradbridge_jax.tracing.builder import Builder
from gradbridge_jax.tracing.places import Places
from gradbridge_jax.tracing.recorder import Recorder
from gradbridge_jax.tracing.rules import CONVERSION_ERRORS, Rules, is_refusal
from gradbridge_keras.trees import register_gradients_with_keras


def differentiate(problem: Problem) -> Differentiation:
    register_gradients_with_keras()
    model = Model.checked(problem)
    names = list(model.trainable)
    unreached: set[str] = set()

    def loss(values: Mapping[str, Any]) -> tuple[Any, Any]:
        result, changes = model.call(problem, [values[name] for name in names])
        terms, aux = split(problem, result)
        total = sum_of(list(terms.values()))
        return problem.scaled(total), (total, aux, changes)

    def recorded_loss(values: Mapping[str, Any]) -> tuple[Any, Any]:
        recorder = Recorder()
        for name in names:
            recorder.add_input(values[name])
        with recorder.active():
            total, rest = loss(values)
        with unguarded():
            structure = Builder(recorder.program(names, {TOTAL: total}), Places(), Rules())
        unreached.update(set(names) - structure.connected())
        return total, rest

    # Under jit there are no values to look at, but the structure is read only once, while tracing.
    is_traced = internals.is_transformed()
    try:
        values = dict(zip(names, model.values, strict=True))
        if is_traced:
            (_, (value, aux, changes)), grads = jax.value_and_grad(recorded_loss, has_aux=True)(values)
        else:
            root, pullback, (value, aux, changes) = jax.vjp(loss, values, has_aux=True)
            (grads,) = pullback(_one(root))
    except Exception as error:
        if isinstance(error, CONVERSION_ERRORS) or is_refusal(error):
            _raise_diagnosis(problem, error)
        raise
    model.commit(changes)
    gradients = {name: None if name in unreached else grads[name] for name in names}
    variables, restructure = model.variables, Restructure(model)
    suspects = () if is_traced else _all_zero(gradients)  # Last, since it waits for the device.
    structure = (*names, _wiring(internals.linear_jaxpr(pullback))) if suspects else None
    return Differentiation(value, aux, gradients, variables, suspects, restructure, structure, is_scaled=True)


def _one(like: Any) -> Any:
    with unguarded():
        return jnp.ones_like(like)


def _wiring(jaxpr: Any) -> tuple[object, ...]:
    """Which operation reads which value. A cut shows in the tangent program as a value that is not read."""
    numbers = {variable: number for number, variable in enumerate(jaxpr.invars)}

    def numbered(atoms: Sequence[Any]) -> list[int | None]:
        return [None if isinstance(atom, Literal) else numbers.get(atom) for atom in atoms]

    parts: list[object] = []
    for equation in jaxpr.eqns:
        inner = map(_wiring, jaxprs_in_params(equation.params))
        parts.append((equation.primitive.name, *numbered(equation.invars), *inner))
        numbers.update({output: len(numbers) + index for index, output in enumerate(equation.outvars)})
    return *parts, *numbered(jaxpr.outvars)


def _raise_diagnosis(problem: Problem, error: Exception) -> None:
    report = None
    with swallowed("diagnosing a failed gradient call"):  # The first error is then the one to show.
        report = gradbridge.diagnose(
            problem.loss, problem.params, *problem.args, has_aux=problem.has_aux, backend="jax"
        )
    if report is not None and any(verdict.status == "blocked" for verdict in report.parameters):
        raise gradbridge.GradientError(report) from error


def _all_zero(gradients: Mapping[str, Any]) -> list[str]:
    with unguarded():
        flags = of_each(_nonzero, list(gradients.values()))
    return [name for name, is_nonzero in zip(gradients, flags, strict=True) if not is_nonzero]


@jax.jit
def _nonzero(gradients: Sequence[Any]) -> Any:
    return jnp.stack([jnp.any(in_device_memory(gradient) != 0) for gradient in gradients])
