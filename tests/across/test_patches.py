"""The patches of every backend: a fault in one costs only the watch, and none outlasts its block."""

import importlib
import inspect
import pickle
import pkgutil
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from types import ModuleType

import numpy as np
import pytest

import gradbridge
from gradbridge.plugin import intercept

X = np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)


def torch_training():
    import torch
    from torch.utils.checkpoint import checkpoint

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 2 * x)

    torch.manual_seed(0)
    model, x = torch.nn.Linear(3, 1).float(), torch.tensor(X)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    for _ in range(3):
        optimizer.zero_grad()
        loss = Double.apply(checkpoint(model, x, use_reentrant=False)).square().mean()
        (slope, _) = torch.autograd.grad(loss, model.parameters(), create_graph=True)
        scaler.scale(loss + slope.sum()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        assert loss.isfinite() and loss.item()
    with torch.no_grad():
        outputs = [model(x) for _ in range(20)]
    return outputs[-1].numpy(), (lambda model: model(x).sum(), model)


def jax_training():
    import jax
    import optax

    def loss(w):
        return ((X @ w - 1) ** 2).mean()

    def step(w, state):
        updates, state = optimizer.update(jax.grad(loss)(w), state)
        return optax.apply_updates(w, updates), state

    optimizer, w = optax.sgd(0.1), jax.numpy.ones(3)
    state, jitted = optimizer.init(w), jax.jit(step, donate_argnums=0)
    for each in (step, jitted, jitted, jitted.lower(w, state).compile()):
        w, state = each(w, state)
    return np.array(w + jax.jvp(loss, (w,), (w,))[1]), (loss, w)


def tensorflow_training():
    import keras
    import tensorflow as tf

    w, optimizer = tf.Variable(tf.ones((3, 1))), keras.optimizers.SGD(0.1)

    def loss(w):
        return tf.reduce_mean((X @ w - 1) ** 2)

    def step():
        with tf.GradientTape() as tape:
            value = loss(w)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(value, [w]), 1.0)
        optimizer.apply_gradients(zip(gradients, [w], strict=True))
        return value

    compiled = tf.function(step, autograph=False)
    for each in (step, compiled, compiled):
        assert float(each())
    w.assign_add(w)
    return w.numpy(), (loss, w)


def theano_training():
    import pytensor

    w = pytensor.shared(np.ones(3), name="w")
    loss = ((X @ w - 1) ** 2).mean()
    updates = zip([w], [w - 0.1 * pytensor.grad(loss, w)], strict=True)
    step = pytensor.function([], loss, updates=list(updates), mode="FAST_COMPILE")
    for _ in range(3):
        step()
    w.set_value(2 * w.get_value())
    return w.get_value(), (loss, [w])


TRAININGS = {
    "torch": (torch_training, ("torch",)),
    "jax": (jax_training, ("jax", "optax")),
    "tensorflow": (tensorflow_training, ("tensorflow", "keras", "numpy")),
    "theano": (theano_training, ("pytensor",)),
}


def private_uses(backend):
    """A backend keeps all its uses of a framework's private names in these functions."""
    for package in (f"gradbridge_{backend}", "gradbridge_keras"):
        internals = importlib.import_module(f"{package}.internals")
        yield from functions_in(internals)
        for part in pkgutil.iter_modules(getattr(internals, "__path__", ()), f"{internals.__name__}."):
            yield from functions_in(importlib.import_module(part.name))


def functions_in(internals):
    for name, value in list(vars(internals).items()):
        is_own = getattr(value, "__module__", None) == internals.__name__
        if inspect.isclass(value):
            methods = inspect.getmembers(value, inspect.isfunction) if is_own and name[0] != "_" else ()
            yield from ((value, each) for each, _ in methods if not each.startswith("_"))
        elif (is_own and inspect.isroutine(value)) or (callable(value) and name in internals.__annotations__):
            yield internals, name


def replaced(owner, name, around):
    """Also where it was imported by name, unless it is a function of the framework itself."""
    return intercept(owner, name, around, aliases=name not in getattr(owner, "__annotations__", ()))


def uses_reached_by(train, backend):
    reached = {}

    def note(use, original, /, *args, **kwargs):
        reached[use] = None
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for use in private_uses(backend):
            stack.enter_context(replaced(*use, partial(note, use)))
        with gradbridge.watch():
            train()
    return list(reached)


def watched(train):
    """The weights, and whether the watch broke down."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gradbridge.GradbridgeWarning)
        with gradbridge.watch() as watcher:
            weights, _ = train()
    told = [each for each in caught if each.category is gradbridge.GradbridgeWarning]
    kinds = [finding.kind for report in watcher.reports for finding in report.findings]
    assert len(told) <= 1 and (not told or "not_observed" in kinds), [str(each.message) for each in told]
    return weights, bool(told)


def renamed(original, /, *args, **kwargs):
    raise AttributeError("a new release has renamed it")


@pytest.mark.swallows
@pytest.mark.parametrize("backend", TRAININGS)
def test_any_private_name_may_go_and_training_goes_on(backend):
    train, _ = TRAININGS[backend]
    (expected, _), harmed = train(), {}
    uses = uses_reached_by(train, backend)
    assert len(uses) >= 5
    for owner, name in uses:
        try:
            with replaced(owner, name, renamed):
                np.testing.assert_array_equal(watched(train)[0], expected)
        except Exception as error:
            harmed[name] = error
    assert not harmed


@pytest.mark.swallows
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("torch", "torch._C._autograd._get_sequence_nr"),
        ("torch", "torch._C._current_graph_task_id"),
        ("jax", "jax.extend.core.find_top_trace"),
    ],
)
def test_a_missing_name_gives_one_warning_and_not_observed(backend, name, monkeypatch):
    def short_training():
        import torch

        weight = torch.ones(2, requires_grad=True)
        weight.square().sum().backward()
        return weight.grad, None

    train = short_training if backend == "torch" else jax_training
    expected, _ = train()
    monkeypatch.delattr(name)
    weights, broke_down = watched(train)
    np.testing.assert_array_equal(weights, expected)
    assert broke_down


def definitions(packages):
    """Whatever can be called or bound in the modules and classes of some packages, and its code."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in packages]
    spaces = [object.__getattribute__(m, "__dict__") for m in modules if issubclass(type(m), ModuleType)]
    classes = {id(v): v for space in spaces for v in space.values() if issubclass(type(v), type)}
    bases = {id(base): base for kind in classes.values() for base in (*kind.__mro__, type(kind))}
    owners = [(space["__name__"], space) for space in spaces] + [(c, vars(c)) for c in bases.values()]
    found = {}
    for owner, space in owners:
        for name, value in space.items():
            if callable(value) or hasattr(type(value), "__get__"):
                function = value.__func__ if type(value) in (classmethod, staticmethod) else value
                found[id(owner), name] = (
                    owner,
                    value,
                    function.__code__ if type(function) is type(renamed) else None,
                )
    return found


@pytest.mark.parametrize("backend", TRAININGS)
def test_nothing_stays_patched(backend):
    train, packages = TRAININGS[backend]
    train()
    before = definitions(packages)
    with gradbridge.watch(verify=True):
        _, (loss, params) = train()
    with gradbridge.watch(eager=True):
        pass
    gradbridge.diagnose(loss, params)
    after, known = definitions(packages), {key for key, _ in before}
    changed = [
        (owner, name)
        for (key, name), (owner, value, code) in after.items()
        if key in known
        and not inspect.isclass(value)
        and any(
            new is not old
            for new, old in zip((value, code), before.get((key, name), (0, 0, 0))[1:], strict=True)
        )
    ]
    assert not changed


@pytest.mark.parametrize(
    "name",
    [
        "torch.autograd.grad",
        "torch.nn.utils.clip_grad_value_",
        "torch.nn.Module.state_dict",
        "torch.Tensor.backward",
        "torch.Tensor._values",
        "jax.vjp",
        "optax.apply_updates",
        "tensorflow.clip_by_norm",
        "pytensor.grad",
    ],
)
def test_a_function_that_is_taken_during_a_watch_is_the_frameworks_own(name):
    """So it can be pickled, then and later, and is found in any table that knows it by identity."""
    package, _, path = name.partition(".")
    look_up = partial(attrgetter(path), importlib.import_module(package))
    plain, saved = look_up(), pickle.dumps(look_up())
    with gradbridge.watch():
        taken = look_up()
        assert taken is plain and pickle.dumps(taken) == saved
    assert pickle.dumps(taken) == saved


def test_a_warning_from_a_keras_optimizer_names_the_line_of_a_plain_run():
    import keras

    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            keras.optimizers.SGD(decay=0.1)
            Talkative(0.1).apply([np.ones(1, "float32")], [keras.Variable(np.ones(1, "float32"))])
        return [(each.filename, each.lineno) for each in caught]

    class Talkative(keras.optimizers.SGD):
        def build(self, variables):
            warnings.warn("from the line that applies", stacklevel=3)
            super().build(variables)

    plain = places()
    with gradbridge.watch():
        assert places() == plain != []
