"""Theano-PyMC or PyTensor, whichever is installed. Functions are compiled in its default mode."""

import contextlib
import importlib
import importlib.util
import io
import itertools

import numpy as np
import scipy.sparse

import gradbridge
from gradbridge_theano.dense import densified
from tests.benchmarks.measuring import Figure, densify_profile, peak_mib, time_ratio

NAME = "theano" if importlib.util.find_spec("theano") else "pytensor"
library, tt = importlib.import_module(NAME), importlib.import_module(f"{NAME}.tensor")
LOST = (3, 77, 200, 512, 640, 901, 999)
CALLS = 58  # Two periods of the watcher's checks.


def many_variables(count, lost=LOST):
    params = [library.shared(np.ones(4), name=f"w{index}") for index in range(count)]
    x = tt.dvector("x")
    return tt.sum([tt.tanh(tt.dot(w, x)) for index, w in enumerate(params) if index not in lost]), params


def naming(count):
    loss, params = many_variables(count)

    def work():
        (finding,) = gradbridge.diagnose(loss, params).findings
        assert finding.parameters == tuple(f"w{index}" for index in LOST)

    return work


def network():
    """Four residual blocks of width 128 on 4 x 64 positions."""
    rng, x = np.random.RandomState(0), tt.fmatrix("x")
    params, hidden = [], x
    for _ in range(4):
        params += [
            library.shared(0.05 * rng.randn(*shape).astype("float32")) for shape in [(128, 512), (512, 128)]
        ]
        hidden = hidden + tt.dot(tt.tanh(tt.dot(hidden, params[-2])), params[-1])
    return tt.mean(hidden**2), params, x, rng.randn(256, 128).astype("float32")


def diagnosing():
    loss, params, x, batch = network()
    return lambda: gradbridge.diagnose(loss, params, feed={x: batch})


def structure_figures():
    loss, params = many_variables(1000)
    work = naming(1000)
    ratio = time_ratio(work, lambda: library.grad(loss, params, disconnected_inputs="ignore"), at_least=3)
    yield Figure(
        "naming 7 of 1,000 variables",
        "one grad call",
        ratio,
        1,
        peak_mib(__name__, "naming", 1000),
    )


def training_figures():
    loss, params, x, batch = network()
    step = library.function([x], [loss, *library.grad(loss, params)])
    ratio = time_ratio(diagnosing(), lambda: step(batch))
    yield Figure(
        "diagnose with feed, healthy",
        "a compiled step",
        ratio,
        None,
        peak_mib(__name__, "diagnosing"),
    )
    ratio = time_ratio(lambda: gradbridge.value_and_grad(loss, params, feed={x: batch}), lambda: step(batch))
    yield Figure("repeated value_and_grad with feed", "a compiled step", ratio, 1.1)

    def rebuilt(params, hidden):
        for inward, outward in zip(params[::2], params[1::2], strict=True):
            hidden = hidden + tt.dot(tt.tanh(tt.dot(hidden, inward)), outward)
        return tt.mean(hidden**2)

    batches = itertools.cycle([batch, -batch])
    ratio = time_ratio(lambda: gradbridge.value_and_grad(rebuilt, params, next(batches)), lambda: step(batch))
    yield Figure("repeated value_and_grad of a function", "a compiled step", ratio, 1.1)
    ratio = time_ratio(lambda: (rebuilt(params, batch), step(batch)), lambda: step(batch))
    yield Figure("floor: that function alone, then the step", "a compiled step", ratio)


def watch_figure():
    def trainer():
        loss, params, x, batch = network()
        updates = [
            (p, p - np.float32(1e-3) * g) for p, g in zip(params, library.grad(loss, params), strict=True)
        ]
        step = library.function([x], loss, updates=updates)
        return lambda: [step(batch) for _ in range(CALLS)]

    alone = trainer()  # Compiled before the watch, so its calls pass straight through.
    with contextlib.redirect_stderr(io.StringIO()), gradbridge.watch() as watcher:
        watched = trainer()
        for _ in range(4):
            watched()
        ratio = time_ratio(watched, alone, seconds=15)
    assert watcher.ok
    return Figure("watch, after its traced steps", "a compiled step", ratio, 1.03)


def read_then_convert(matrix):
    for indices in (matrix.row, matrix.col) if matrix.format == "coo" else (matrix.indptr, matrix.indices):
        indices.max()
    return matrix.toarray()


def densify_figures():
    rng = np.random.RandomState(0)
    rows = np.repeat(rng.randint(50_000, size=4096), 128)
    entries = rng.randn(len(rows)).astype("float32"), (rows, np.tile(np.arange(128), 4096))
    for form in ("coo", "csr", "csc"):
        matrix = scipy.sparse.coo_matrix(entries, (50_000, 128)).asformat(form)
        yield from densify_profile(
            f"SciPy {form.upper()}", matrix, densified, read_then_convert, type(matrix).toarray, "toarray"
        )


def figures():
    yield from structure_figures()
    yield from training_figures()
    yield watch_figure()
    yield from densify_figures()
