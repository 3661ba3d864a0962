"""Keeps the runs of a `diagnose` call inside a watched script from counting as its steps."""

import threading


class _Pause(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1

    def __bool__(self) -> bool:
        return self.depth > 0


paused = _Pause()
