import collections
import functools

import numpy as np
import pytest

import gradbridge
from gradbridge.plugin import Problem, leaves, name_uniquely, replace_leaves, unique_names
from tests.core.sketches import healthy

Pair = collections.namedtuple("Pair", "left right")


def circular():
    params = {"layers": []}
    params["layers"].append(params)
    return params


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({}, {}, r"params \(dict\) holds no parameters"),
        (None, {}, "holds no parameters"),
        (iter(()), {}, "consumed already"),
        (circular(), {}, "dict at 'layers.0' holds itself"),
        (["text"], {}, "No backend recognises parameters of type str.*Backends: .*sketch"),
        (healthy("w"), {"backend": "mxnet"}, "no backend named 'mxnet'"),
        (healthy("w"), {"feed": [1]}, "feed is a list"),
        (healthy("w"), {"ignore": [3]}, "ignore holds a int"),
    ],
)
def test_each_mistake_has_its_message(params, options, message):
    with pytest.raises(gradbridge.UsageError, match=message):
        gradbridge.diagnose(lambda params: params, params, **options)


def shape_of(value):
    return value.shape if isinstance(value, np.ndarray) else None


@pytest.mark.parametrize(
    ("result", "has_aux", "message"),
    [
        (np.ones(3), False, r"shape \(3,\), but must be a scalar"),
        (0.5, False, "float, not a tensor"),
        (None, False, "Return the loss"),
        ((np.ones(()), 1), False, "has_aux=True"),
        (np.ones(()), True, r"must return \(loss, aux\)"),
        ({}, False, "empty mapping"),
        ({"fit": np.ones(2)}, False, "term 'fit' has shape"),
        ({"total": np.ones(()), "fit": np.ones(())}, False, "kept for the sum"),
    ],
)
def test_results_that_are_no_loss(result, has_aux, message):
    with pytest.raises(gradbridge.UsageError, match=message):
        Problem(None, None, has_aux=has_aux).split(result, shape_of)


def test_how_the_loss_is_called():
    def call(loss, *args):
        return Problem.checked(loss, "p", args).call("p")

    assert call(lambda: "bare") == "bare"
    assert call(functools.partial(lambda a, b: a + b, "a", "b")) == "ab"
    assert call(lambda *everything: everything, 1) == ("p", 1)
    assert call(lambda params, x=2: (params, x)) == ("p", 2)
    with pytest.raises(gradbridge.UsageError, match=r"takes \(x, y\).*with 2 further"):
        call(lambda x, y: None, 1, 2)
    with pytest.raises(gradbridge.UsageError, match="not a function"):
        call(0.5, 1)


def test_generators_are_read_once():
    assert Problem.checked(0, iter([("a", 1), ("b", 2)]), ()).params == {"a": 1, "b": 2}
    assert Problem.checked(0, iter([1, 2]), ()).params == [1, 2]


def test_names_are_dotted_paths_and_unique():
    shared = [1]
    tree = {"a": Pair(shared, shared), "b": (2,)}
    assert list(leaves(tree)) == [("a.left.0", 1), ("a.right.0", 1), ("b.0", 2)]
    assert replace_leaves(tree, "xyz") == {"a": Pair(["x"], ["y"]), "b": ("z",)}
    assert unique_names(["w", "w", "w#2", "", "w"]) == ["w", "w#3", "w#2", "param", "w#4"]
    assert name_uniquely([("first", shared), ("tied", shared)]) == {"first": shared}


def test_a_wrong_name_gets_a_suggestion():
    with pytest.raises(KeyError, match=r"encoder\.weight"):
        healthy("encoder.weight").report()["encoder.wieght"]
