"""`value_and_grad`: JAX's own, plus the knowledge of which zeros stand for a missing gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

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


def differentiate(problem: Problem) -> Differentiation:
    model = Model.checked(problem)
    names = list(model.trainable)
    unreached: set[str] = set()

    def loss(values: Mapping[str, Any]) -> tuple[Any, Any]:
        result, changes = model.call(problem, [values[name] for name in names])
        terms, aux = split(problem, result)
        return sum_of(list(terms.values())), (aux, changes)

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
        step = jax.value_and_grad(recorded_loss if is_traced else loss, has_aux=True)
        (value, (aux, changes)), grads = step(dict(zip(names, model.values, strict=True)))
    except Exception as error:
        if isinstance(error, CONVERSION_ERRORS) or is_refusal(error):
            _raise_diagnosis(problem, error)
        raise
    model.commit(changes)
    gradients = {name: None if name in unreached else grads[name] for name in names}
    variables, restructure = model.variables, Restructure(model)
    suspects = () if is_traced else _all_zero(gradients)  # Last, since it waits for the device.
    return Differentiation(value, aux, gradients, variables, suspects, restructure)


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
