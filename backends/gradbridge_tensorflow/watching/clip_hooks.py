"""Following gradients through the script's calls that clip them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gradbridge.plugin import site_of, swallowed
from gradbridge_tensorflow import measuring
from gradbridge_tensorflow.tracing import places
from gradbridge_tensorflow.watching import clipping
from gradbridge_tensorflow.watching.gradient_index import key_of
from gradbridge_tensorflow.watching.observer import Observer

Original = Callable[..., Any]


class ClipHooks:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._monitor = observer, observer.monitor

    def by_optimizer(self, optimizer: Any, gradients: Sequence[Any]) -> None:
        if any(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
            for function, given, limit in clipping.of_optimizer(optimizer, gradients):
                self._clipped(function, given, given, limit)

    def clip(self, function: str, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if args and not self._observer.is_off:
            with swallowed("following a clipped gradient"), self._observer.unseen():
                position = 2 if function == "clip_by_value" else 1
                limit = args[position] if len(args) > position else kwargs[clipping.LIMITS[function]]
                is_list = function == "clip_by_global_norm"
                own_norm = kwargs.get("use_norm", args[2] if is_list and len(args) > 2 else None)
                given, clipped = (args[0], result[0]) if is_list else (args[:1], [result])
                self._clipped(function, given, clipped, limit, own_norm is not None)
        return result

    def _clipped(
        self,
        function: str,
        given: Sequence[Any],
        clipped: Sequence[Any],
        limit: Any,
        has_own_norm: bool = False,
    ) -> None:
        gradient_index, raw = self._observer.gradient_index, dict[str, Any]()
        gradient_index.clip_sites.add(site_of(places.running()))
        for old, new in zip(given, clipped, strict=True):
            if found := gradient_index.holding(old):
                entry, name = found, found.names[key_of(old)]
                entry.names[key_of(new)] = name
                raw |= {name: old} if key_of(old) in entry.results else {}
        if not raw or tf.is_symbolic_tensor(limit):
            return
        if not tf.executing_eagerly():
            with tf.init_scope():
                number = measuring.number(limit) or 0.0
            entry.clips.append(clipping.Clip(function, list(raw), number, places.here(), has_own_norm))
        elif self._monitor.tracing:
            clip = clipping.Clip(
                function, list(raw), measuring.number(limit) or 0.0, places.running(), has_own_norm
            )
            for handling in clip.handlings(raw, measuring.number(entry.scale)):
                self._monitor.handled(handling)
