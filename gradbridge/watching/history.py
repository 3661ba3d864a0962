"""The samples of a run, thinned so that their number stays bounded."""

from __future__ import annotations

from gradbridge.report import Sample
from gradbridge.watching.schedule import MAX_HISTORY


class History:
    def __init__(self) -> None:
        self.samples: list[Sample] = []

    def add(self, sample: Sample) -> None:
        samples = self.samples
        samples.append(sample)
        if len(samples) > MAX_HISTORY:
            # The one that is missed least goes. Early steps, where much happens, may lie closer together.
            def gap_left(index: int) -> float:
                return float((samples[index + 1].step - samples[index - 1].step) / samples[index].step ** 0.5)

            del samples[min(range(1, len(samples) - 1), key=gap_left)]
