"""PyTorch's initialisers, and the in-place and view operations of its own OpInfo table, under a watch."""

import gc
import inspect
import itertools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import gradbridge

pytestmark = pytest.mark.filterwarnings("ignore", "error::gradbridge.GradbridgeWarning")
SAMPLES = 3
MODEL = None
INITIALISERS = [f for name, f in vars(nn.init).items() if name[0] != "_" and name[-1] == "_"]


def outcome(program):
    torch.manual_seed(0)
    try:
        return [value.detach() for value in tree_leaves(program()) if isinstance(value, torch.Tensor)]
    except Exception as error:
        return type(error)


def assert_same_under_a_watch(programs, monkeypatch):
    gc.freeze()  # The table is large, and a watch would search it for models.
    monkeypatch.setitem(globals(), "MODEL", nn.Module())
    expected = [outcome(program) for program in programs]
    with gradbridge.watch(steps=10 * len(programs)) as watcher:
        found = [outcome(program) for program in programs]
    assert "not_observed" not in {finding.kind for finding in watcher.reports[0].findings}
    assert any(isinstance(plain, list) for plain in expected)
    for watched, plain in zip(found, expected, strict=True):
        if isinstance(plain, type) or isinstance(watched, type):
            assert watched is plain
        else:
            torch.testing.assert_close(watched, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("initialise", INITIALISERS, ids=lambda f: f.__name__)
def test_initialisers(initialise, monkeypatch):
    required = [p for p in inspect.signature(initialise).parameters.values() if p.default is p.empty]

    def program(shape, part):
        weight = MODEL.weight = nn.Parameter(torch.ones(shape))
        initialise(part(weight), *[0.5] * (len(required) - 1))
        (weight * torch.randn(shape)).sum().backward()
        return weight, weight.grad

    parts = [lambda w: w, lambda w: w.data, lambda w: w[:2], lambda w: w.transpose(0, 1)]
    programs = [
        lambda s=shape, p=part: program(s, p) for shape in [(4, 6), (6, 4), (4, 4, 3)] for part in parts
    ]
    assert_same_under_a_watch(programs, monkeypatch)


def samples_of(op, count=SAMPLES):
    torch.manual_seed(0)
    samples = itertools.islice(op.sample_inputs_func(op, "cpu", torch.float32, False), count)
    return [s for s in samples if isinstance(s.input, torch.Tensor) and s.input.layout == torch.strided]


def called(function, sample, target):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
    return function(target, *args, **kwargs)


def is_view(op):
    def shares(sample):
        target = sample.input.clone()
        return any(
            getattr(result, "_base", None) is target for result in tree_leaves(called(op.op, sample, target))
        )

    return any(map(shares, samples_of(op, 1)))


def written_in_place(op, sample):
    def write(target):
        return called(op.inplace_variant, sample, target)

    return [write, lambda target: write(target[...])]


def written_through_a_view(op, sample):
    return [lambda target: tree_leaves(called(op.op, sample, target))[0].mul_(2)]


def programs_of(op, writes):
    """Each write goes to a parameter off the record, and to an activation on it."""

    def program(sample, write, recorded):
        weight = MODEL.weight = nn.Parameter(sample.input.clone())
        target = weight * 2 if recorded else weight
        with torch.set_grad_enabled(recorded):
            write(target)
        target.sum().backward()
        return target, weight.grad

    return [
        lambda s=sample, w=write, r=recorded: program(s, w, r)
        for sample in samples_of(op)
        for write in writes(op, sample)
        for recorded in (False, True)
    ]


def operations():
    with pytest.MonkeyPatch.context() as patch:
        # The import would forbid every later test to set a switch such as `allow_tf32`.
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    # Resizing leaves new memory uninitialised, so no two runs agree. The jiterator needs a GPU.
    return [
        op
        for op in op_db
        if op.supports_dtype(torch.float32, "cpu") and not op.name.startswith(("resize", "jiterator"))
    ]


def test_operations_in_place(monkeypatch):
    chosen = [op for op in operations() if op.inplace_variant]
    assert len(chosen) > 100
    programs = [program for op in chosen for program in programs_of(op, written_in_place)]
    assert_same_under_a_watch(programs, monkeypatch)


def test_views(monkeypatch):
    chosen = [op for op in operations() if not op.supports_out and is_view(op)]
    assert len(chosen) > 25
    programs = [program for op in chosen for program in programs_of(op, written_through_a_view)]
    assert_same_under_a_watch(programs, monkeypatch)
