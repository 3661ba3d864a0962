"""Theano-PyMC or PyTensor, whichever is installed. Functions are compiled in its default mode."""

import functools
import importlib
import importlib.util

import numpy as np
import scipy.sparse

import gradbridge
from tests.benchmarks import measuring
from tests.benchmarks.measuring import time_ratio

NAME = "theano" if importlib.util.find_spec("theano") else "pytensor"
library, tt = importlib.import_module(NAME), importlib.import_module(f"{NAME}.tensor")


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


def trainer():
    loss, params, x, batch = network()
    gradients = library.grad(loss, params)
    updates = [(p, p - np.float32(1e-2) * g) for p, g in zip(params, gradients, strict=True)]
    compiled = functools.cache(lambda: library.function([x], loss, updates=updates))
    return lambda: compiled()(batch)


def densify_ratio():
    rng = np.random.RandomState(0)
    rows = np.repeat(rng.randint(50_000, size=4096), 128)
    entries = rng.randn(len(rows)).astype("float32"), (rows, np.tile(np.arange(128), 4096))
    matrix = scipy.sparse.csr_matrix(entries, (50_000, 128))
    return time_ratio(lambda: gradbridge.densify(matrix), matrix.toarray, 100)


def figures():
    loss, params, x, batch = network()
    step = library.function([x], [loss, *library.grad(loss, params)])

    def ratio(call):
        return time_ratio(lambda: call(loss, params, feed={x: batch}), lambda: step(batch))

    return {
        measuring.HEALTHY: ratio(gradbridge.diagnose),
        measuring.VALUE_AND_GRAD: ratio(gradbridge.value_and_grad),
        measuring.DENSIFY: densify_ratio(),
    }
