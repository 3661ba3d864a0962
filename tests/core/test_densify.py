import collections
import types

import numpy as np
import pytest

import gradbridge
from gradbridge import densify

Layer = collections.namedtuple("Layer", "weight bias")


class Diagonal:
    def __init__(self, values):
        self.values = np.array(values, np.float32)


@pytest.fixture(autouse=True)
def diagonals(plug_in):
    def gradbridge_densify(gradient, request):
        if not isinstance(gradient, Diagonal):
            return None
        request.reserve(gradient.values.shape * 2, 4)
        return np.diag(gradient.values)

    plug_in(types.SimpleNamespace(gradbridge_densify=gradbridge.hookimpl(gradbridge_densify)))


def test_the_structure_is_kept_and_dense_values_are_not_copied():
    bias = np.ones(2)
    grads = collections.OrderedDict(layer=Layer(Diagonal([1, 2]), bias), rest=[None, (0.5,)])
    dense = densify(grads)
    assert type(dense) is collections.OrderedDict and type(dense["layer"]) is Layer
    assert dense["layer"].weight.tolist() == [[1, 0], [0, 2]] and dense["layer"].bias is bias
    assert dense["rest"] == [None, (0.5,)] and isinstance(grads["layer"].weight, Diagonal)


def test_like_turns_none_into_zeros_unless_told_otherwise():
    like = {"w": np.ones((2, 3), np.float16)}
    for grads, key in (({"w": None}, "w"), ([None], 0)):
        zeros = densify(grads, like)[key]
        assert (zeros.shape, zeros.dtype, zeros.any()) == ((2, 3), np.float16, False)
    assert densify({"w": None}, like, missing="none") == {"w": None}


def test_a_large_result_is_refused_by_name_and_size():
    with pytest.raises(
        gradbridge.DensifyError, match=r"'net\.table'.*\(100000, 100000\).*40,000,000,000 bytes"
    ):
        densify({"net": {"table": Diagonal(np.ones(100_000))}})
    with pytest.raises(gradbridge.DensifyError, match=r"'w'.*48 bytes"):
        densify([None], {"w": np.ones(6)}, max_bytes=47)


def test_bad_input():
    circular = []
    circular.append(circular)
    for call, message in [
        (lambda: densify(circular), "holds itself"),
        (lambda: densify(1.0, to="torch"), "to='torch'"),
        (lambda: densify(1.0, max_bytes=-1), "max_bytes=-1"),
        (lambda: densify({"w": None}, {"v": 1.0}), "none for 'w'"),
        (lambda: densify({"w": "text"}), "'w': no densifier knows the type str"),
        (lambda: gradbridge.ragged_mask(np.ones(2)), "needs a ragged"),
        (lambda: gradbridge.to_ragged(np.ones(2), np.ones(2)), "needs a ragged"),
        (lambda: gradbridge.value_and_grad(sum, [], missing="skip"), "missing='skip'"),
    ]:
        with pytest.raises(gradbridge.GradbridgeError, match=message):
            call()


def test_a_nesting_that_is_too_deep():
    nesting = np.ones(1)
    for _ in range(5000):
        nesting = [nesting]
    with pytest.raises(gradbridge.DensifyError, match="nested too deeply"):
        densify(nesting)
