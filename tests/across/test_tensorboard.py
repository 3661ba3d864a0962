"""`--tensorboard`, read back by TensorBoard's own reader."""

import math

import pytest

from gradbridge import UsageError
from gradbridge.contract.registry import registry
from gradbridge.report import Sample
from gradbridge.tensorboard import logging_to

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def scalars_in(folder):
    reader = events.EventAccumulator(str(folder)).Reload()
    return {tag: {each.step: each.value for each in reader.Scalars(tag)} for tag in reader.Tags()["scalars"]}


def test_each_sample_is_written_at_once_and_none_after_the_block(tmp_path):
    send = registry().manager.hook.gradbridge_step
    with logging_to(tmp_path / "new/folder"):
        send(sample=Sample(1, 0.5, {"é/w": 2.0}, {"é/w": 4.0}, {}))
        assert scalars_in(tmp_path / "new/folder")["gradbridge/loss"] == {1: 0.5}
        send(sample=Sample(8, None, {"é/w": 1e300}, {}, {"é/w": 0.25}))
    send(sample=Sample(9, 1.0, {}, {}, {}))
    assert scalars_in(tmp_path / "new/folder") == {
        "gradbridge/loss": {1: 0.5},
        "gradient_norm/é/w": {1: 2.0, 8: math.inf},
        "weight_norm/é/w": {1: 4.0},
        "update_size/é/w": {8: 0.25},
    }


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(UsageError, match="Cannot write to the folder"), logging_to(tmp_path / "taken"):
        pass
