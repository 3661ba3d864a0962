"""Keeping arrays for a while without keeping them in memory."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


def free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class Shelf:
    """A temporary file without a name. It is gone once nothing on it can be asked for any more."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, array: Any) -> Callable[[], Any]:
        """Gives the function that reads it back. All must be put before any is read."""
        place = self._file.tell()
        pickle.dump(array, self._file, protocol=5)
        return partial(self._read, place)

    def _read(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)
