"""A marker on the result of a gradient call. It has no outputs and no effects, so it compiles to nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from gradbridge.plugin import Location, Parameter
from gradbridge_jax.jaxprs.operands import Sample
from gradbridge_jax.jaxprs.program import Program, called_body
from gradbridge_jax.measuring import fingerprint, in_device_memory, safe_norm, silent_slices
from gradbridge_jax.watching.scales import Factor

BatchAxes = tuple[tuple[int | None, ...], ...]
"""For each enclosing vmap, outermost first, the axis that it added to each operand."""


@dataclass(eq=False)
class GradientCall:
    """One gradient call, as it was traced. It holds no values."""

    parameters: list[Parameter]
    label: str
    """Goes before the names if another model has the same ones."""
    is_bare: bool
    """Whether the call differentiates arrays that are in no container, which may well be inputs."""
    deliver: Callable[[Reading], None]
    """Takes the values, if the call is eager."""
    program: Program | None = None
    has_loss: bool = True
    """Otherwise it is a `vjp` or `jacrev` of another kind of function, and a zero stands in for the loss."""
    unexamined: str | None = None
    """Why it is only counted. It has no parameters then."""
    location: Location | None = None
    factor: Factor | None = None
    discarded: frozenset[int] = frozenset()
    """The parameters whose gradient the compiled step never reads."""
    outlines: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.label


class Summary(NamedTuple):
    """What is measured at one gradient call. A pulse leaves out the weights and the silence."""

    loss: Any
    factor: Any
    """The value of the site's factor, or 0 if there is none."""
    norms: Sequence[Any]
    weights: Sequence[Any] = ()
    silence: Sequence[Any] = ()

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss) and np.isfinite(self.norms).all())


class Reading(NamedTuple):
    """What passes through a tap: the loss, the gradients, and the inputs of the site's program."""

    site: GradientCall
    operands: Sequence[Any]
    batch_axes: BatchAxes = ()
    originals: Sequence[Any] = ()
    """The parameters, each as it was before any cast that the loss was given instead."""

    @property
    def gradients(self) -> Sequence[Any]:
        return self.operands[1 : 1 + len(self.site.parameters)]

    @property
    def inputs(self) -> Sequence[Any]:
        return self.operands[1 + len(self.site.parameters) :]

    @property
    def weights(self) -> Sequence[Any]:
        return self.originals or self.inputs[: len(self.site.parameters)]

    def pulse(self) -> Summary:
        loss = _mean(self.operands[0]) if self.site.has_loss else np.float32(0)
        factor: Any = np.float32(0)
        if found := self.site.factor:
            if found.position is None:
                factor = np.float32(found.constant)
            elif self.inputs:
                factor = _mean(self.inputs[found.position])
        return Summary(loss, factor, list(map(safe_norm, self.gradients)))

    def summary(self) -> Summary:
        silence = [self._silence(index, gradient) for index, gradient in enumerate(self.gradients, 1)]
        return self.pulse()._replace(weights=list(map(fingerprint, self.weights)), silence=silence)

    def _silence(self, index: int, gradient: Any) -> tuple[Any, Any] | None:
        is_zero = in_device_memory(gradient) == 0
        for axes in self.batch_axes:
            is_zero = is_zero if axes[index] is None else is_zero.all(axes[index])
        return silent_slices(is_zero) if jnp.ndim(is_zero) and is_zero.size else None

    def sample(self) -> Sample:
        """The values of one call. Under `vmap`, of the first member with NaN or Inf, or else the first."""
        reading = self
        while reading.batch_axes:
            axes = reading.batch_axes[0]
            measured = zip([reading.operands[0], *reading.gradients], axes, strict=False)
            nonfinite = [_first_nonfinite(value, axis) for value, axis in measured if axis is not None]
            index = min((found for found in nonfinite if found is not None), default=None)
            first_cotangent = len(axes) - len(self.site.program.outputs if self.site.program else ())
            input_axes = axes[1 + len(self.site.parameters) : first_cotangent]
            is_jacobian = index is None and all(axis is None for axis in input_axes)
            operands = [
                value
                if axis is None
                else _blend(value, axis)
                if is_jacobian
                else jax.lax.index_in_dim(value, index or 0, axis, keepdims=False)
                for value, axis in zip(reading.operands, axes, strict=True)
            ]
            reading = Reading(self.site, operands, reading.batch_axes[1:])
        return Sample(reading.inputs)


@jax.jit
def _mean(value: Any) -> Any:
    return jnp.mean(value.real.astype(float))


def _blend(rows: Any, axis: int) -> Any:
    """A cotangent that stands for all rows of a Jacobian. Equal weights would cancel in a softmax."""
    weights = jnp.linspace(1, 2, rows.shape[axis]).astype(rows.dtype)
    return jnp.moveaxis(rows, axis, -1) @ weights


def _first_nonfinite(value: Any, axis: int) -> int | None:
    rows = np.moveaxis(~np.asarray(jnp.isfinite(value)), axis, 0)
    found = np.flatnonzero(rows.any(tuple(range(1, rows.ndim))))
    return int(found[0]) if found.size else None


TAP = Primitive("gradbridge_tap")
TAP.multiple_results = True


def tap(reading: Reading) -> None:
    TAP.bind(*reading.operands, site=reading.site, batch_axes=reading.batch_axes)


def bodies(eqn: Any) -> list[Any]:
    """The bodies in which a tap can be followed."""
    if eqn.primitive.name == "while":
        return [eqn.params["body_jaxpr"].jaxpr]
    is_followed = called_body(eqn) or eqn.primitive.name in ("scan", "cond", "shard_map")
    return list(jaxprs_in_params(eqn.params)) if is_followed else []


def steps_in(eqns: Sequence[Any]) -> int:
    """How many gradient calls they make. A cond counts as its longest branch, a while loop as one turn."""
    steps = 0
    for eqn in eqns:
        inner = max((steps_in(body.eqns) for body in bodies(eqn)), default=int(eqn.primitive is TAP))
        steps += inner * eqn.params["length"] if eqn.primitive.name == "scan" else inner
    return steps


@TAP.def_impl
def _deliver(*operands: Any, site: GradientCall, batch_axes: BatchAxes) -> list[Any]:
    site.deliver(Reading(site, operands, batch_axes))
    return []


def _batch(
    operands: Any, axes: Any, *, site: GradientCall, batch_axes: BatchAxes
) -> tuple[list[Any], list[Any]]:
    tap(Reading(site, operands, (tuple(axes), *batch_axes)))
    return [], []


TAP.def_abstract_eval(lambda *avals, **params: [])
mlir.register_lowering(TAP, lambda context, *operands, **params: [])
batching.primitive_batchers[TAP] = _batch
# A gradient that is differentiated in turn is part of a loss, and no step.
ad.primitive_jvps[TAP] = lambda primals, tangents, **params: ([], [])
ad.primitive_transposes[TAP] = lambda cotangents, *operands, **params: [None] * len(operands)
