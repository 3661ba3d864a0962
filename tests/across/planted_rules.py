"""Random right rules, and each kind of error planted in them. Every backend runs this on its own blocks."""

import numpy as np

import gradbridge

SEEDS = range(3)
# What becomes of one input's gradient, as a function of the upstream gradient, and how that is reported.
ERRORS = {
    "sign": (lambda right, g, x: -1 * right(g), "has the wrong sign."),
    "factor": (lambda right, g, x: 1.05 * right(g), "is 1.05 times"),
    "small factor": (lambda right, g, x: 0.95 * right(g), "is 0.95 times"),
    "upstream": (lambda right, g, x: right(0 * x + 1), "ignores the upstream gradient"),
    "left out": (lambda right, g, x: None, "is left out"),
    "formula": (lambda right, g, x: right(g) * x, "is off by"),
}


def wrong(report):
    return [f for f in report.findings if f.kind == "wrong_gradient" and f.severity == "error"]


def passes(report):
    return report.ok and "passed verification" in str(report.caveats)


def random_function(blocks, rng):
    """A chain of one to three functions of one value, and its derivative."""
    tanh, relu = blocks.tanh, blocks.relu
    links = [
        (tanh, lambda x: 1 - tanh(x) * tanh(x)),
        (lambda x: x * x * x + x, lambda x: 3 * x * x + 1),
        (lambda x: relu(x) * x + x, lambda x: 2 * relu(x) + 1),
        (lambda x: tanh(20 * x) + x, lambda x: 21 - 20 * tanh(20 * x) * tanh(20 * x)),
    ]
    chain = [links[index] for index in rng.integers(len(links), size=rng.integers(1, 4))]

    def both(x):
        slope = 1
        for function, derivative in chain:
            x, slope = function(x), slope * derivative(x)
        return x, slope

    return lambda x: both(x)[0], lambda x: both(x)[1]


def check_planted_errors(blocks, seed):
    rng = np.random.default_rng(seed)
    (f, df), (h, dh) = random_function(blocks, rng), random_function(blocks, rng)
    values = rng.normal(0, 0.7, size=(2, 12)).astype(np.float32)

    def diagnosed(plant=None, victim=None):
        def backward(g, x, y):
            rights = [lambda g: g * df(x) * h(y), lambda g: g * f(x) * dh(y)]
            return tuple(plant(r, g, x) if index == victim else r(g) for index, r in enumerate(rights))

        rule = blocks.custom_rule(lambda x, y: f(x) * h(y), backward)
        params = dict(zip("ab", map(blocks.parameter, values), strict=True))
        return gradbridge.diagnose(lambda p: blocks.sum(rule(p["a"], p["b"])), params, verify=True)

    report = diagnosed()
    assert not report.findings, report
    assert "passed verification" in str(report.caveats)
    for name, (plant, words) in ERRORS.items():
        report = diagnosed(plant, rng.integers(2))
        problems = [finding for finding in report.findings if finding.severity != "note"]
        assert [finding.kind for finding in problems] == ["wrong_gradient"], (name, report)
        assert problems[0].detail.count("The gradient for") == 1, (name, report)
        assert words in problems[0].detail, (name, report)


def rounded(values, bits=10):
    """With this many bits of mantissa. TF32 has 10, and bfloat16 has 7."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.round(np.ldexp(mantissas, bits + 1)), exponents - bits - 1).astype(values.dtype)


def check_rounding_kernel(blocks, dot):
    """`dot(a, b, transposed)` multiplies matrices that it rounds to TF32. `transposed` is 0, 1 or None."""
    rng = np.random.default_rng(0)
    values = {"x": rng.normal(size=(16, 8)), "w": rng.normal(size=(8, 4)) / 3}
    params = {name: blocks.parameter(value.astype(np.float32)) for name, value in values.items()}

    def diagnosed(slope):
        def backward(g, x, w):
            g = g * slope(blocks.tanh(dot(x, w, None)))
            return dot(g, w, 1), dot(x, g, 0)

        rule = blocks.custom_rule(lambda x, w: blocks.tanh(dot(x, w, None)), backward)
        return gradbridge.diagnose(lambda p: blocks.sum(rule(p["x"], p["w"])), params, verify=True)

    assert wrong(diagnosed(lambda y: 1 - y))
    report = diagnosed(lambda y: 1 - y * y)
    assert not report.findings, report
    return report
