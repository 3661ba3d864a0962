"""How the analysis alone scales, on graphs with a cut in the middle."""

import gradbridge
from tests.benchmarks.measuring import Figure, peak_mib, scaling_times
from tests.core import sketches

gradbridge.register(sketches)


def diagnosis(operations, parameters):
    names = [f"layers.{index}.weight" for index in range(parameters)]

    def work():
        sketch = sketches.Sketch(*names)
        node = sketch.nodes[0]
        for index in range(operations):
            if index == operations // 2:
                node = sketch.cut("stop_gradient", 0, node)
            node = sketch.op("matmul", index % 50, node, sketch.nodes[index * parameters // operations])
        report = sketch.ends(node).measures(**dict.fromkeys(names[parameters // 2 :], 1.0)).report()
        assert len(report.findings[0].parameters) == parameters // 2

    return work


def figures():
    for what, small, large in (
        ("1,000,000 operations", (100_000, 10), (1_000_000, 10)),
        ("100,000 parameters", (10_000, 10_000), (100_000, 100_000)),
    ):
        before, after = (peak_mib(__name__, "diagnosis", *sizes) for sizes in (small, large))
        yield from scaling_times(f"{what}, time", "a tenth as many", diagnosis(*large), diagnosis(*small))
        yield Figure(f"{what}, memory", "a tenth as many", after / before, 12, after)
