"""The helpers that all backends share."""

import contextlib
import functools
import gc
import math
import sys
import threading
from collections import namedtuple
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from gradbridge.plugin import (
    FlowBuilder,
    Gradient,
    Graph,
    Health,
    Location,
    Locator,
    Pause,
    Reason,
    ScriptNames,
    Size,
    descendants,
    frozen_cause,
    host_norm,
    intercept,
    script_variables,
)
from tests.support import python


class Variable:
    def __init__(self, name=None):
        self.name = name


def search():
    return script_variables(Locator(), lambda value: type(value) is Variable)


def name_in(found, value):
    return found[id(value)][0]


def test_an_attribute_beats_an_index_and_both_beat_a_loop_variable():
    layers = [SimpleNamespace(w=Variable()), SimpleNamespace(w=Variable())]
    params = [layers[0].w, layers[1].w, Variable()]
    for layer, each in zip([*layers, layers[1]], params, strict=True):
        assert layer and each
    for stray in [Variable()]:
        found = search()
        assert name_in(found, stray) == "stray"
    assert [name_in(found, value) for value in params] == ["layers.0.w", "layers.1.w", "params.2"]


def test_a_variable_that_a_loop_reads_first_is_no_loop_variable():
    weight, items = Variable(), [(1, 2)]
    model = SimpleNamespace(w=weight)
    assert [weight for _ in items] == [
        model.w
    ]  # Python 3.13 stores `_` and loads `weight` in one instruction.
    assert name_in(search(), weight) == "weight"


def test_a_starred_target_is_a_loop_variable():
    layers = [(SimpleNamespace(w=Variable()), 0)]
    for layer, *_ in layers:
        assert name_in(search(), layer.w) == "layers.0.0.w"


def test_pythons_own_files_are_known_when_the_prefix_is_a_link(tmp_path):
    """Homebrew points the prefix at opt/, while the modules keep their names under Cellar/."""
    (tmp_path / "opt").symlink_to(sys.base_prefix)
    program = f"""import contextlib, sys
sys.base_prefix = sys.base_exec_prefix = {str(tmp_path / "opt")!r}
sys.modules.pop("sysconfig", None)
from gradbridge.plugin import Locator
print(Locator().in_frames([(contextlib.__file__, 137, "__enter__"), ("train.py", 3, "main")]))
"""
    assert python("-c", program).stdout == "train.py:3\n"


def test_a_file_is_pythons_or_a_librarys_by_whichever_link_it_is_reached(tmp_path):
    for folder in ("env/site-packages", "store/zoo"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "lib").symlink_to(Path(contextlib.__file__).parent)
    (tmp_path / "contextlib.py").symlink_to(contextlib.__file__)
    (tmp_path / "packages").symlink_to(tmp_path / "env/site-packages")
    (tmp_path / "env/site-packages/zoo").symlink_to(tmp_path / "store/zoo")
    files = [
        "lib/contextlib.py",
        "contextlib.py",
        "packages/net.py",
        "env/site-packages/zoo/net.py",
        "train.py",
    ]
    assert [file for file in files if Locator().is_user_file(str(tmp_path / file))] == ["train.py"]


def test_the_search_runs_no_code_of_the_script_and_survives_cycles():
    class Touchy(dict):
        def __getattribute__(self, name):
            raise AssertionError(name)

    table = Touchy(pair=namedtuple("Pair", "w b")(Variable(), None))
    table["itself"] = table
    model = SimpleNamespace(_w=Variable(), _cache=[Variable()])
    found = search()
    assert name_in(found, table["pair"].w) == "table.pair.w"
    assert name_in(found, model._w) == "model._w"
    assert id(model._cache[0]) not in found


def test_a_value_keeps_its_own_name_only_if_that_tells_it_apart():
    names = ScriptNames(search, lambda value: value.name)
    first, second, bias = Variable("W"), Variable("W"), Variable("b")
    assert names.of([first, bias]) == ["first", "b"]
    assert names.of([second, first, second]) == ["second", "first", "second"]


def test_a_name_is_never_given_twice_and_keeps_nothing_alive():
    names = ScriptNames()
    assert names.claim("param#2") == "param#2"
    assert [names.of([Variable()])[0] for _ in range(3)] == ["param", "param#3", "param#4"]
    gc.collect()
    assert not any(type(value) is Variable and names.get(value) for value in gc.get_objects())


def test_a_pause_nests_and_holds_on_its_own_thread_alone():
    pause, seen = Pause(), []
    with pause:
        with pause:
            thread = threading.Thread(target=lambda: seen.append(bool(pause)))
            thread.start()
            thread.join()
        seen.append(bool(pause))
    assert [*seen, bool(pause)] == [False, True, False]


def doubled(original, *args):
    return 2 * original(*args)


def test_aliases_are_patched_and_restored_even_if_made_meanwhile(monkeypatch):
    home, early, late = modules = [ModuleType(name) for name in ("home", "early", "late")]
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    original = home.one = early.renamed = lambda: 1
    with intercept(home, "one", doubled, aliases=True):
        with intercept(home, "one", doubled, aliases=True):
            late.one = home.one
            assert early.renamed() == 4
        assert early.renamed is home.one
        assert late.one() == 2
    assert home.one is early.renamed is late.one is original


def test_a_property_is_routed_and_keeps_its_setter():
    class Box:
        size = property(lambda self: self.stored, lambda self, value: setattr(self, "stored", value))

    box = Box()
    with intercept(Box, "size", doubled):
        box.size = 3
        assert box.size == 6
    assert box.size == 3


@pytest.mark.parametrize("attribute", [3, functools.cached_property(len), property()])
def test_what_cannot_be_called_is_refused(attribute):
    box = type("Box", (), {"size": attribute})
    with pytest.raises(TypeError, match="'size' is a"), intercept(box, "size", doubled):
        pass
    assert vars(box)["size"] is attribute


def square_of_sum():
    graph = Graph()
    unused, w, x = graph.add_parameter("unused"), graph.add_parameter("w"), graph.add("x", role="input")
    total = graph.add("add", Location("a.py", 1, "f"), [w, x, unused], "sum")
    graph.terms["total"] = graph.add("mul", None, [total, total])
    return graph


def test_severing_cuts_one_of_two_parallel_edges():
    graph = square_of_sum()
    graph.sever(3, 4, Reason("stop_gradient", hint="do not."))
    graph.sever(1, 4, Reason("stop_gradient"))
    assert list(graph.inputs[4]) == [3]
    assert [(cut.source, cut.hint) for cut in graph.cuts[4]] == [(3, "do not.")]
    assert descendants([2], range(4), graph.sources) == {2, 3}


def test_an_excerpt_renumbers_the_graph_and_its_flow():
    graph, builder = square_of_sum(), FlowBuilder()
    graph.sever(2, 3, Reason("stop_gradient"))
    builder.value(3, Health.NAN)
    builder.arrived(3, Health.FINE, Size.of([0.0, 3.0, 4.0, 0.0]))
    builder.sent(4, 3, Health.NAN)
    builder.sent(4, 3, Health.ZERO)
    builder.sent(3, 1, None)
    part, numbers = graph.excerpt([4, 3, 2, 1], lambda location: None)
    flow = builder.flow(graph, {"w": Gradient(0.0), "unused": None}).excerpt(part, numbers)
    assert (part.parameters, part.terms, part.roles) == ({"w": 0}, {"total": 3}, {1: "input", 2: "sum"})
    assert (list(part.inputs[2]), part.cuts[2][0][:2], part.locations[2]) == ([0], (1, 2), None)
    assert flow.values == {2: Health.NAN}
    assert flow.cotangents == {2: Health.FINE, 0: Health.ZERO}
    assert flow.contributions == {(3, 2): Health.NAN}
    assert flow.sizes == {2: Size(5.0, 0.5), 0: Size(0.0, 1.0)}


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30, math.inf])
def test_a_norm_neither_underflows_nor_overflows(scale):
    assert host_norm(np.float32([3 * scale, 4 * scale])) == pytest.approx(5 * scale, rel=1e-6, abs=0)


def test_an_integer_is_frozen_by_its_dtype_whatever_its_flag():
    causes = [frozen_cause(dtype, flag) for dtype in ("int32", "bfloat16") for flag in (True, False)]
    assert causes == ["integer_dtype", "integer_dtype", None, "not_trainable"]
