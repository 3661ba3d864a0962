"""A plugin that writes each measured step of a watched run for TensorBoard."""

from __future__ import annotations

import importlib.util
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradbridge.contract.hookspecs import hookimpl
from gradbridge.contract.registry import register, unregister
from gradbridge.errors import UsageError, describe_type
from gradbridge.report import Sample


@contextmanager
def logging_to(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Write the samples of the watches inside this block to a new event file in `directory`."""
    if not isinstance(directory, (str, os.PathLike)):
        raise UsageError(f"tensorboard is a {describe_type(directory)}. Pass the path of a folder.")
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("TensorBoard is not installed. Install it, or gradbridge's 'tensorboard' extra.")
    try:
        folder = Path(directory).resolve()  # The script may change its working directory.
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write to the folder {str(directory)!r}: {error.strerror}.") from None
    plugin = EventFile(folder)
    register(plugin, f"tensorboard in {folder}")
    try:
        yield
    finally:
        unregister(plugin)


class EventFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}.gradbridge"

    @hookimpl
    def gradbridge_step(self, sample: Sample) -> None:
        # Imported late, since they load NumPy, whose threads the script may yet want to set. The writers
        # above RecordWriter would also start a thread, and import TensorFlow wherever it is installed.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=sample.step, summary={"value": list(_scalars(sample))})
        with open(self.path, "ab") as file:
            writer = RecordWriter(file)
            if not file.tell():
                writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            writer.write(event.SerializeToString())


def _scalars(sample: Sample) -> Iterator[dict[str, Any]]:
    if sample.loss is not None:
        yield {"tag": "gradbridge/loss", "simple_value": sample.loss}
    for group, values in (
        ("gradient_norm", sample.gradient_norms),
        ("weight_norm", sample.weight_norms),
        ("update_size", sample.update_sizes),
    ):
        yield from ({"tag": f"{group}/{name}", "simple_value": value} for name, value in values.items())
