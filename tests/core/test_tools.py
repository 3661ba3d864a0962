import collections
import math
import types

import numpy as np
import pytest

import gradbridge
from gradbridge import all_finite, clip_by_global_norm, coalesce, global_norm
from gradbridge.plugin import Arithmetic
from tests.forms import Entries, check_form, check_numbers_as_limits

Layer = collections.namedtuple("Layer", "weight bias")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_numpy_arrays(dtype):
    check_form(Entries.dense, dtype=dtype)


def test_numbers_as_limits():
    check_numbers_as_limits(np.asarray)


def test_structure_numbers_and_nothing():
    weight = np.array([3.0], np.float32)
    grads = collections.OrderedDict(layer=Layer(weight, None), shift=4)
    assert coalesce(grads)["layer"].weight is weight
    clipped, norm = clip_by_global_norm(grads, 2.5)
    assert (
        type(clipped) is type(grads) and clipped == {"layer": Layer([1.5], None), "shift": 2.0} and norm == 5
    )
    assert clip_by_global_norm(grads, math.inf) == (grads, 5)
    assert clip_by_global_norm([None], 1) == ([None], 0) and all_finite({})


class Diagonal(list):
    pass


def test_a_type_with_only_a_densifier_is_measured_dense(plug_in):
    def gradbridge_densify(gradient):
        return np.diag(gradient) if isinstance(gradient, Diagonal) else None

    plug_in(types.SimpleNamespace(gradbridge_densify=gradbridge.hookimpl(gradbridge_densify)))
    clipped, norm = clip_by_global_norm({"w": Diagonal([3.0, 4.0])}, 2.5)
    assert norm == 5 and clipped["w"].tolist() == [[1.5, 0], [0, 2]]


def test_a_plugin_gives_its_type_an_arithmetic(plug_in):
    class Diagonals(Arithmetic):
        def coalesced(self, gradients):
            return gradients

        def norm(self, coalesced):
            return math.hypot(*(value for each in coalesced for value in each))

        def clipped(self, coalesced, norm, limit):
            return [Diagonal(value * limit / max(norm, limit) for value in each) for each in coalesced]

        def all_finite(self, gradients):
            return math.isfinite(self.norm(gradients))

    arithmetic = Diagonals()
    hook = gradbridge.hookimpl(lambda gradient: arithmetic if isinstance(gradient, Diagonal) else None)
    plug_in(types.SimpleNamespace(gradbridge_arithmetic=hook))
    (diagonal, array), norm = clip_by_global_norm([Diagonal([3.0]), np.array([4.0])], 2.5)
    assert (type(diagonal), diagonal, array.tolist(), norm) == (Diagonal, [1.5], [2.0], 5)
    assert not all_finite([Diagonal([1.0]), np.array(np.nan)])


def test_bad_input():
    circular = []
    circular.append(circular)
    for call, message in [
        (lambda: global_norm(circular), "hold themselves"),
        (lambda: all_finite({"w": "text"}), "A str is no gradient"),
        (lambda: coalesce(iter([1.0])), "list_iterator is no gradient"),
        *((lambda m=m: clip_by_global_norm([1.0], m), "is no limit") for m in (0, -1.0, math.nan, None, "1")),
    ]:
        with pytest.raises(gradbridge.UsageError, match=message):
            call()
