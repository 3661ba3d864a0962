"""What a gradient call differentiates: its parameters' names, and whether they are parameters at all."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from gradbridge.plugin import intercept
from gradbridge_jax import recognition
from gradbridge_jax.trees import Path, flatten, is_inexact, is_linen_state, name_of

_NNX_WRAPPERS = ((GetAttrKey("states"), SequenceKey(0)), (GetAttrKey("__state__"),))


class Arguments:
    def __init__(self, function: Any, argnums: int | Sequence[int], args: Sequence[Any]) -> None:
        self.function, self.args = function, args
        self.positions = [n % len(args) for n in ([argnums] if isinstance(argnums, int) else argnums)]
        self.is_bare = all(jax.tree_util.all_leaves([args[position]]) for position in self.positions)

    @property
    def are_inputs(self) -> bool:
        """As in grad(loss, argnums=1)(params, x): plain arrays, after a model that is held fixed."""
        if not self.is_bare:
            return False
        before = [arg for arg in self.args[: min(self.positions)] if not jax.tree_util.all_leaves([arg])]
        return any(map(is_inexact, jax.tree.leaves(before)))

    @property
    def label(self) -> str:
        return self._argument_name(self.positions[0])

    def names(self) -> list[str]:
        """One for each leaf, in JAX's order."""
        prefixed = self.is_bare or len(self.positions) > 1
        names = []
        for position in self.positions:
            prefix = (DictKey(self._argument_name(position)),) if prefixed else ()
            names += [name_of((*prefix, *_unwrapped(path))) for path in flatten(self.args[position]).paths]
        return names

    def state_flags(self) -> list[bool]:
        """For each leaf, whether Flax declares it to be state, though it is differentiated with the rest."""
        flags = []
        for position in self.positions:
            flat = flatten(self.args[position], recognition.is_nnx_statistic)
            for path, leaf in zip(*flat[:2], strict=True):
                is_statistic = recognition.is_nnx_statistic(leaf)
                flags += [True] * len(jax.tree.leaves(leaf)) if is_statistic else [is_linen_state(path)]
        return flags

    def _argument_name(self, position: int) -> str:
        if recognition.is_equinox(self.args[position]):
            return type(self.args[position]).__name__
        try:
            parameter = list(inspect.signature(self.function).parameters.values())[position]
        except (IndexError, TypeError, ValueError):
            return f"arg{position}"
        is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        return parameter.name if is_named else f"arg{position}"


def _unwrapped(path: Path) -> Path:
    """Without the keys of the containers in which NNX's transformations pass a model to JAX's."""
    for wrapper in _NNX_WRAPPERS:
        for start in range(len(path) - len(wrapper)):
            if path[start : start + len(wrapper)] == wrapper:
                return (*path[:start], *path[start + len(wrapper) :])
    return path


@contextmanager
def keras_paths() -> Iterator[dict[int, str]]:
    """Keras differentiates a bare list. Its variables show when a stateless call pairs them with it."""
    paths: dict[int, str] = {}

    def around(
        original: Callable[..., None], scope: Any, state_mapping: Any = None, *a: Any, **k: Any
    ) -> None:
        pairs = list(state_mapping or ())
        original(scope, pairs, *a, **k)
        paths.update({id(value): variable.path for variable, value in pairs})

    scope = getattr(sys.modules.get("keras"), "StatelessScope", None)
    if scope is None:
        yield paths
        return
    with intercept(scope, "__init__", around):
        yield paths
