"""One gradient call, recorded as JAX traces it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

import gradbridge_keras
from gradbridge.plugin import TOTAL, Parameter, intercept, unique_names
from gradbridge.toolkit.hooks import as_from_caller, guarded
from gradbridge_jax import internals, recognition
from gradbridge_jax.jaxprs.program import Program
from gradbridge_jax.jaxprs.trees import is_inexact
from gradbridge_jax.parameters import describe
from gradbridge_jax.tracing.recorder import Recorder
from gradbridge_jax.tracing.rules import CONVERSION_ERRORS
from gradbridge_jax.watching.failures import Failures
from gradbridge_jax.watching.names import Arguments, keras_variables
from gradbridge_jax.watching.observer import Observer
from gradbridge_jax.watching.scales import factor_of
from gradbridge_jax.watching.taps import GradientCall, Reading

CALL = "A gradient call"


class Recording:
    """One gradient call that is looked at."""

    def __init__(self, observer: Observer, request: internals.Request, primals: Any) -> None:
        self._observer, self._primals = observer, primals
        self._is_staged, self._is_grad = internals.is_staging(), request.is_grad
        self._location = observer.locator.here()
        arguments = self._arguments = Arguments(request)
        are_floats = [is_inexact(jax.typeof(leaf)) for leaf in jax.tree.leaves(primals)]
        chosen = [index for index, is_chosen in enumerate(arguments.chosen) if is_chosen]
        facts = zip(chosen, arguments.names(), arguments.state_flags(), strict=True)
        described = {index: (name, is_state) for index, name, is_state in facts if are_floats[index]}
        self._names = [name for name, _ in described.values()]
        self._are_state = [is_state for _, is_state in described.values()]
        self._floats = [
            *described,
            *(i for i, is_float in enumerate(are_floats) if is_float and i not in described),
        ]
        """The positions of the parameters among the leaves, then those of the other floats."""
        self._inputs = self._float_leaves(primals)
        self._frozen: list[Parameter] = []
        self._program: Program | None = None
        self._refused: Any = None
        self._loss: Any = 0.0
        self._checks_keys = False
        self.site: GradientCall | None = None

    def run(self, vjp: Callable[..., Any], function: Any, options: dict[str, Any]) -> Any:
        def record(function: Any, *tracers: Any) -> Any:
            return self._record(function, tracers, options.get("has_aux", False))

        def recorded(*tracers: Any) -> Any:
            return as_from_caller(guarded(record, self._observer.monitor.guard))(function, *tracers)

        self._checks_keys = jax.config.jax_debug_key_reuse
        result = vjp(recorded, *self._primals, **options)
        with self._observer.attempt(CALL):
            has_loss = self._is_loss(result[0])
            self._loss = result[0] if has_loss else 0.0
            site = self._site(has_loss)
            if not self._names:
                self._observer.observe_frozen(
                    self._frozen or [Parameter(site.label, (), "float32", "not_trainable")]
                )
            elif self._is_staged or (has_loss and not is_inexact(result[0])):  # Its values may never be seen.
                self._observer.postpone(site)
            if sparse := self._arguments.sparse:
                named = zip(self._names, self._observer.parameters_of(site), strict=True)
                self._observer.monitor.irregular([p for name, p in named if name in sparse], "sparse")
            self.site = site
        return result

    def reading(self, gradients: Any, cotangents: Any) -> Reading:
        assert self.site is not None
        inputs, program = self._inputs, self._program
        if program and program.outputs:
            inputs = [*inputs, *filter(_is_float, jax.tree.leaves(cotangents))]
        is_whole = program and not program.blind and len(inputs) == len(program.inputs) + len(program.outputs)
        inputs = inputs if is_whole and all(map(self._is_fit, inputs)) else []
        return Reading(self.site, [self._loss, *self._float_leaves(gradients)[: len(self._names)], *inputs])

    def _is_fit(self, value: Any) -> bool:
        """A mutable array has changed by now, and JAX's check of random keys would count the tap as a use."""
        if not recognition.is_array(value):
            return recognition.is_host_number(value)
        return not (self._checks_keys and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))

    def _is_loss(self, result: Any) -> bool:
        is_number = recognition.is_array(result) or recognition.is_host_number(result)
        return is_number and (self._is_grad or (np.shape(result) == () and _is_float(result)))

    def _record(self, function: Any, tracers: Sequence[Any], has_aux: bool) -> Any:
        recorder = Recorder(is_guest=True)
        leaves = self._float_leaves(tracers)
        for leaf in leaves:
            recorder.add_input(leaf)
        try:
            with (
                self._noting_conversions(recorder, leaves),
                keras_variables() as variables,
                recorder.active(),
            ):
                # NNX objects may be changed only under the trace that made them.
                result = function(*jax.tree.map(lambda leaf: leaf, tracers))
        except Exception as error:
            with self._observer.attempt(CALL):
                self._adopt_names(variables, leaves)
                self._explain_forward(recorder, error)
            raise
        else:
            with self._observer.attempt(CALL):
                self._adopt_names(variables, leaves)
                self._finish(recorder, result, has_aux)
            return result
        finally:
            self._refused = None
            recorder.forget()
            recorder.values.clear()

    def _finish(self, recorder: Recorder, result: Any, has_aux: bool) -> None:
        if recorder.blind:
            self._observer.monitor.caveat(recorder.blind)
        if recorder.is_full or not self._names:
            return
        if not self._is_staged:
            recorder.note_unread_arrays(jax.tree.leaves(result))
        output = result[0] if has_aux and isinstance(result, (tuple, list)) and result else result
        if self._is_loss(output):
            self._program = recorder.program(self._names, {TOTAL: output})
        else:
            leaves = jax.tree.leaves(output)
            self._program = recorder.program(self._names, {}, list(filter(_is_float, leaves)) or leaves)
        self._inputs += recorder.values[len(self._inputs) :]

    def _explain_forward(self, recorder: Recorder, error: Exception) -> None:
        refused = None
        if isinstance(error, CONVERSION_ERRORS) and self._refused is not None:
            refused = recorder.variable_of(internals.unbatched(self._refused)[0])
        else:
            recorder.note_failed_operation(error)
        self._program = recorder.program(self._names, {})
        site = self._site(has_loss=False)
        if refused is None and internals.is_from_custom_rule(error):
            Failures(self._observer).in_custom_rule(site, error, recorder.running_operands())
        else:
            Failures(self._observer).in_forward_pass(site, error, refused)

    @contextmanager
    def _noting_conversions(self, recorder: Recorder, leaves: Sequence[Any]) -> Iterator[None]:
        def refuse(original: Callable[..., None], error: Any, tracer: Any, *rest: Any, **named: Any) -> None:
            self._refused = tracer
            original(error, tracer, *rest, **named)

        def reveal(original: Callable[[Any], Any], tracer: Any) -> Any:
            if recorder.variable_of(tracer) is not None and (op := internals.conversion_in_progress()):
                recorder.note_escape(tracer, op)
            return original(tracer)

        with ExitStack() as hooks:
            with self._observer.attempt("Conversions to Python numbers"):
                for kind in CONVERSION_ERRORS:
                    hooks.enter_context(intercept(kind, "__init__", refuse))
                if leaves and not self._is_staged:
                    hook = guarded(reveal, self._observer.monitor.guard)
                    hooks.enter_context(intercept(type(leaves[0]), "to_concrete_value", hook))
            yield

    def _adopt_names(self, variables: dict[int, Any], leaves: Sequence[Any]) -> None:
        if variables:
            pairs = zip(leaves, self._names, strict=False)
            self._names = [
                variables[id(leaf)].path if id(leaf) in variables else name for leaf, name in pairs
            ]
            described = (gradbridge_keras.describe(each.path, each) for each in variables.values())
            self._frozen = [parameter for parameter in described if parameter.frozen == "not_trainable"]

    def _site(self, has_loss: bool) -> GradientCall:
        parameters = list(map(describe, unique_names(self._names), self._inputs, self._are_state))
        states = zip(parameters, self._are_state, strict=True)
        parameters = [p._replace(nature="statistic") if is_state else p for p, is_state in states]
        arguments, program = self._arguments, self._program
        return GradientCall(
            parameters,
            arguments.label,
            arguments.is_bare,
            self._observer.deliver,
            program,
            has_loss,
            location=self._location,
            factor=factor_of(program) if program and program.terms else None,
        )

    def _float_leaves(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree)
        return [leaves[index] for index in self._floats]


def _is_float(value: Any) -> bool:
    return isinstance(value, float) or is_inexact(value)
