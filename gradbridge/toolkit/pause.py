"""Keeping gradbridge's own calls of a framework out of its hooks."""

import threading


class Pause(threading.local):
    """True inside `with pause:`, on that thread alone. Blocks may nest."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1

    def __bool__(self) -> bool:
        return self.depth > 0


paused = Pause()
"""Keeps the runs of a `diagnose` call inside a watched script from counting as its steps."""
