"""One property of `coalesce`, `global_norm`, `clip_by_global_norm` and `all_finite`, for every form."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradbridge

SHAPE = (5, 3)
LIMIT = 0.5


class Two(NamedTuple):
    weight: object
    bias: object


class Entries(NamedTuple):
    """Rows of a table, which may repeat."""

    rows: np.ndarray
    values: np.ndarray

    def dense(self):
        dense = np.zeros(SHAPE, self.values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(dense, self.rows, self.values)
        return dense

    def elements(self):
        """The same as row indices, column indices and values."""
        width = SHAPE[1]
        return np.repeat(self.rows, width), np.tile(np.arange(width), len(self.rows)), self.values.ravel()

    def compressed(self):
        """The same as CSR's values, column indices and row starts, with the repeats left in."""
        rows, columns, values = self.elements()
        order = np.argsort(rows, kind="stable")
        return values[order], columns[order], np.searchsorted(rows[order], np.arange(SHAPE[0] + 1))


@st.composite
def entries(draw, dtype):
    # Few counts, since a compiler builds a program for each. Small integers times a power of 2 sum exactly.
    count = draw(st.sampled_from([0, 6, 6, 6]))
    rows = draw(st.lists(st.integers(0, SHAPE[0] - 1), min_size=count, max_size=count))
    numbers = st.lists(st.integers(-8, 8), min_size=count * SHAPE[1], max_size=count * SHAPE[1])
    values = np.array(draw(numbers), np.float64).reshape(count, SHAPE[1])
    if dtype == "complex64":
        values = values + 1j * values[::-1]
    values *= 2.0 ** draw(st.sampled_from([-6, 0, 9] if dtype == "float16" else [-90, -6, 0, 90]))
    if count and (nonfinite := draw(st.sampled_from([None, None, None, np.nan, np.inf, -np.inf]))):
        values[draw(st.integers(0, count - 1)), 0] = nonfinite
    return Entries(np.array(rows, np.int64), values.astype(dtype))


def tools(grads):
    clipped, norm = gradbridge.clip_by_global_norm(grads, LIMIT)
    summed = gradbridge.coalesce(grads)
    return summed, clipped, norm, gradbridge.global_norm(grads), gradbridge.all_finite(grads)


def check_form(make, *, dtype="float32", run=tools, stored=None, form=type, examples=25):
    """Hold one form to NumPy. `stored` gives the values that a gradient stores, if the form can repeat."""

    def numbers(gradient):
        return gradbridge.densify(gradient, to="numpy")

    def check(first, second):
        grads = {"table": make(first), "rest": [None, (make(second),)]}
        before = numbers(grads["table"]).copy()
        summed, clipped, norm, alone, is_finite = run(grads)
        dense = [each.dense() for each in (first, second)]
        exact = np.linalg.norm(np.abs(np.concatenate(dense)).astype(np.float64))
        np.testing.assert_array_equal(numbers(grads["table"]), before)
        assert bool(is_finite) == np.isfinite(exact) == np.isfinite(float(norm))
        for result in (summed, clipped):
            assert result["rest"][0] is None and type(result["rest"][1]) is tuple
            assert (form(result["table"]), result["table"].dtype) == (
                form(grads["table"]),
                grads["table"].dtype,
            )
        if not np.isfinite(exact):
            assert not np.isfinite(numbers([clipped["table"], clipped["rest"][1][0]])).all()
            return
        np.testing.assert_allclose([float(norm), float(alone)], exact, rtol=1e-5)
        np.testing.assert_array_equal(numbers(summed["table"]), dense[0])
        expected = dense[0].astype(np.complex128) * LIMIT / max(exact, LIMIT)
        rtol, atol = (2e-3, 1e-7) if dtype == "float16" else (1e-5, 1e-37)
        np.testing.assert_allclose(numbers(clipped["table"]), expected, rtol=rtol, atol=atol)
        if stored:
            assert np.count_nonzero(stored(summed["table"])) == np.count_nonzero(dense[0])

    seeded(examples)(given(entries(dtype), entries(dtype))(check))()


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def check_many_repeats(make, run=tools):
    """`make(entries)` gives a gradient in half precision, where a running sum of ones would stall."""
    count = 5000

    @seeded(3)
    @given(st.integers(0, 2**16))
    def check(seed):
        rng = np.random.default_rng(seed)
        repeats = Entries(
            rng.choice([1, 1, 1, 3], count), rng.integers(1, 4, (count, SHAPE[1])).astype("float32")
        )
        gradient, exact = make(repeats), repeats.dense()
        summed, clipped, norm, alone, is_finite = run(gradient)
        assert summed.dtype == clipped.dtype == gradbridge.densify(gradient).dtype == gradient.dtype
        assert is_finite and [float(norm), float(alone)] == pytest.approx(
            [np.linalg.norm(exact)] * 2, rel=2**-8
        )
        for result, factor in ((gradient, 1), (summed, 1), (clipped, LIMIT / np.linalg.norm(exact))):
            found = gradbridge.densify(result, to="numpy").astype("float32")
            np.testing.assert_allclose(found, exact * factor, rtol=2**-6)

    check()


def check_limit(make, make_limit, clip=gradbridge.clip_by_global_norm):
    """`make_limit(number)` gives a limit of one kind. Unlike a Python number, it may be 0."""

    @seeded(25)
    @given(st.sampled_from([0, 2.0**-10, 1, 2.0**30]), st.sampled_from([0.0, 0.5, 8.0, 2.0**15, np.inf]))
    def check(size, limit):
        values = np.array([3, -4], "float32") * np.float32(size)
        (clipped,), norm = clip([make(values)], make_limit(limit))
        found = gradbridge.densify(clipped, to="numpy")
        assert found.dtype == values.dtype and float(norm) == pytest.approx(5 * size)
        np.testing.assert_allclose(found, values * (limit / (5 * size) if 5 * size > limit else 1), rtol=1e-6)

    check()


def check_numbers_as_limits(make):
    """NumPy's scalars, and numbers beyond the range of the gradient's dtype."""
    for kind in (np.float16, np.float32, np.array):
        check_limit(make, lambda number, kind=kind: kind(number) if number else np.array(number))
    (clipped,), _ = gradbridge.clip_by_global_norm([make(np.ones(2, "float32"))], 1e300)
    assert gradbridge.densify(clipped, to="numpy").tolist() == [1, 1]


def check_tuples(variable, tensor, value=lambda result: result):
    """Variables that hold gradients count in any container, and the variable of a pair in none."""
    three, four, zero, nonfinite = (variable(np.array([n], "float32")) for n in (3, 4, 0, np.nan))
    for holding in (lambda *two: two, Two, lambda *two: [two], lambda a, b: ((zero, a), b)):
        assert value(gradbridge.global_norm(holding(three, four))) == 5
        assert not value(gradbridge.all_finite(holding(three, nonfinite)))
    clipped, _ = gradbridge.clip_by_global_norm((three, four), 2.5)
    assert [float(value(each)[0]) for each in clipped] == [1.5, 2]
    pairs = [(tensor(np.array([5], "float32")), nonfinite), (None, four)]
    clipped, norm = gradbridge.clip_by_global_norm(pairs, 2.5)
    assert value(norm) == 5 and value(gradbridge.all_finite(pairs))
    assert clipped[0][1] is nonfinite and clipped[1][1] is four


def check_huge_table(make, run=tools):
    """`make(rows, values, shape)` gets a table that would take 512 GiB if it were dense."""
    summed, clipped, norm, _, is_finite = run(
        make(np.array([7, 2**30 - 1, 7]), np.ones((3, 128), "float32"), (2**30, 128))
    )
    assert np.isclose(float(norm), (5 * 128) ** 0.5) and bool(is_finite) and type(summed) is type(clipped)
    assert np.isclose(float(gradbridge.global_norm(clipped)), LIMIT)


def check_overflowing_repeats(make, run=tools):
    """Each stored value is finite, and their sum is not."""
    for dtype in ("float16", "float32"):
        values = np.full((2, SHAPE[1]), 0.75 * np.finfo(dtype).max, dtype)
        assert not run(make(Entries(np.array([1, 1]), values)))[-1]
        assert run(make(Entries(np.array([1, 2]), values)))[-1]
