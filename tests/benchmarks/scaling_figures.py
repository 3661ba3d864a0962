"""How time and memory grow with ten times the operations or the parameters. Each run has its own process."""

import contextlib
import statistics
import time
from functools import partial

import numpy as np

import gradbridge
from tests.benchmarks.measuring import Cost, Figure, calls_of, cost_of

SIZES = {"operations": 1_000_000, "parameters": 100_000}
SECONDS = 60


def repeated(operation, value, times):
    for _ in range(times):
        value = operation(value)
    return value


def sketch_problem(operations, parameters):
    """A graph with a cut in the middle, and no framework."""
    from tests.core import sketches

    with contextlib.suppress(gradbridge.UsageError):  # It is registered already.
        gradbridge.register(sketches)
    names = [f"layers.{index}.weight" for index in range(parameters)]
    operations += parameters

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


def healthy(loss, params, **options):
    return lambda: gradbridge.diagnose(loss, params, **options).raise_for_problems()


def torch_problem(operations, parameters):
    import torch

    def loss(model):
        return repeated(lambda h: h + 1.0, torch.stack(list(model.parameters())), operations).sum()

    return healthy(loss, torch.nn.ParameterList(torch.ones(2) for _ in range(parameters)))


def jax_problem(operations, parameters):
    import jax

    def loss(params):
        total = np.float32(0)
        for weight in params.values():
            total = jax.lax.add(total, weight)
        return repeated(jax.lax.neg, total, operations)

    return partial(gradbridge.connectivity, loss, {f"w{i}": np.float32(1) for i in range(parameters)})


def tensorflow_problem(operations, parameters):
    import tensorflow as tf

    def loss(params):
        return repeated(tf.negative, sum(tf.square(each) for each in params), operations)

    return healthy(loss, [tf.Variable(1.0) for _ in range(parameters)])


def theano_problem(operations, parameters):
    from tests.benchmarks.theano_figures import library, tt

    params = [library.shared(np.ones(4), name=f"w{index}") for index in range(parameters)]
    loss = tt.tanh(params[0])
    for weight in params[1:]:
        loss = loss + weight
    return healthy(repeated(tt.neg, loss, operations).sum(), params)


PROBLEMS = {
    "the analysis alone": sketch_problem,
    "PyTorch diagnose": torch_problem,
    "JAX connectivity": jax_problem,
    "TensorFlow diagnose": tensorflow_problem,
    "PyTensor diagnose, without feed": theano_problem,
}


def prepared(name, what, size):
    """A small problem comes first, so that imports are not counted."""
    PROBLEMS[name](10, 10)()
    return PROBLEMS[name](**{"operations": 10, "parameters": 10, what: size})


def growth(name, what, size):
    """Small runs stand on both sides of each large one, so that drift in the machine's speed cancels."""
    cost = partial(cost_of, __name__, "prepared", name, what)
    smalls, larges, deadline = [cost(size // 10)], [], time.perf_counter() + SECONDS
    while not larges or time.perf_counter() < deadline:
        larges.append(cost(size))
        smalls.append(cost(size // 10))
    small, large = (Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in (smalls, larges))
    work = f"{name}, {size:,} {what}"
    yield Figure(work, "time at a tenth", large.seconds / small.seconds, 12)
    yield Figure(work, "memory at a tenth", large.peak_mib / small.peak_mib, 12, large.peak_mib)
    if large.seconds > 12 * small.seconds:
        rest = (large.seconds - large.collecting) / (small.seconds - small.collecting)
        yield Figure(work, "time at a tenth, less the cycle collector's", rest)
        few, many = (calls_of(__name__, "prepared", name, what, each) for each in (size // 10, size))
        yield Figure(work, "function calls at a tenth", many / few)


def figures():
    for name in PROBLEMS:
        for what, size in SIZES.items():
            yield from growth(name, what, size)
