"""Where the time of a PyTorch diagnosis goes, as shares of one plain step."""

import gc
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from gradbridge import diagnosis as core
from gradbridge.gradients import training as core_training
from gradbridge.plugin import Locator, Problem, intercept
from gradbridge_torch import state, training
from gradbridge_torch.diagnosis import experiment
from gradbridge_torch.tracing.boundaries import Attachment
from gradbridge_torch.tracing.history import History
from tests.benchmarks.measuring import Figure, seconds_of, time_ratio, time_ratios
from tests.benchmarks.torch_figures import FAULTS, STEP, diagnosis, gpt2, plain, tiny_mlp

PHASES = {
    "listing, saving and restoring state": [
        (experiment.Inventory, "__init__"),
        (experiment._Experiment, "__init__"),
        (state.SavedState, "restore"),
        (core._HostGenerators, "__init__"),
        (core._HostGenerators, "restore"),
    ],
    "patching and unpatching": [(Attachment, "attach"), (Attachment, "detach")],
    "traced forward pass": [(Problem, "call")],
    "backward pass": [(experiment, "gradients_of")],
    "norms": [(experiment.Job, "summarise")],
    "observed second pass": [(experiment._Experiment, "flow")],
}
ADDED_BY_VALUE_AND_GRAD = {
    "listing the parameters": [(experiment.Inventory, "__init__")],
    "the search for reentrant checkpoints": [(training, "has_custom_functions")],
    "norms, to find all-zero gradients": [(training, "summarise")],
    "densify": [(core_training, "densify")],
}


class Stopwatch:
    """A phase inside another one counts towards the outer."""

    def __init__(self):
        self.seconds, self.running = Counter(), False

    def time(self, phase, original, /, *args, **kwargs):
        if self.running:
            return original(*args, **kwargs)
        self.running, start = True, time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            self.seconds[phase] += time.perf_counter() - start
            self.running = False

    @contextmanager
    def timing(self, phases):
        gc.collect()  # Or the garbage of building the models would be charged to a phase.
        with ExitStack() as stack:
            for phase, functions in phases.items():
                for owner, attribute in functions:
                    stack.enter_context(intercept(owner, attribute, partial(self.time, phase)))
            yield


def phases(name, build, rounds):
    (model, loss), work, watch = build(), diagnosis(*build()), Stopwatch()
    whole, baseline, forward = 0.0, 0.0, Stopwatch()
    step = plain(model, partial(forward.time, "forward", loss))
    work(), plain(model, loss)()
    with watch.timing(PHASES):
        for _ in range(rounds):
            whole += seconds_of(work)
            baseline += seconds_of(step)
    seconds = {**watch.seconds, "analysis, report and the rest": whole - watch.seconds.total()}
    seconds["(the plain step's forward pass)"] = forward.seconds["forward"]
    for phase, spent in seconds.items():
        yield Figure(f"{name}: {phase}", STEP, spent / baseline)


def value_and_grad_phases(rounds):
    (model, loss), watch, baseline = gpt2(), Stopwatch(), 0.0
    work, step = partial(core_training.value_and_grad, loss, model), plain(model, loss)
    work(), step()
    with watch.timing(ADDED_BY_VALUE_AND_GRAD):
        for _ in range(rounds):
            work()
            baseline += seconds_of(step)
    for phase, spent in watch.seconds.items():
        yield Figure(f"value_and_grad: {phase}", STEP, spent / baseline)


class Idle(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def floor(model, loss):
    """What any diagnosis costs that sees each call from Python and measures the gradients."""

    def work():
        with Idle():
            value = loss(model)
        torch.stack(torch._foreach_norm(torch.autograd.grad(value, parameters))).tolist()

    parameters = list(model.parameters())
    return time_ratio(work, plain(model, loss))


def without(work, *replacements):
    """The work with a part cut out, which is the most that tuning that part could gain."""

    def reduced():
        found = [getattr(owner, name) for owner, name, _ in replacements]
        for replacement in replacements:
            setattr(*replacement)
        try:
            work()
        finally:
            for (owner, name, _), original in zip(replacements, found, strict=True):
                setattr(owner, name, original)

    return reduced


def nothing(*arguments):
    return None


PARTS = {
    "the search for lines": [(Locator, "here", nothing), (Locator, "entering", nothing)],
    "the marks on autograd's nodes": [(History, "mark", nothing)],
    "saving modules and random generators": [
        (state.SavedState, "save_module", nothing),
        (state.SavedState, "has_module", lambda *_: True),
        (core._HostGenerators, "__init__", nothing),
        (core._HostGenerators, "restore", nothing),
    ],
}


def ablations(name, build, seconds):
    work, step = diagnosis(*build()), plain(*build())
    parts = {f"without {part}": cuts for part, cuts in PARTS.items()}
    parts = {"whole": [], **parts, "without all three": [cut for cuts in PARTS.values() for cut in cuts]}
    ratios = time_ratios([without(work, *cuts) for cuts in parts.values()], step, seconds)
    for part, ratio in zip(parts, ratios, strict=True):
        yield Figure(f"{name}: {part}", STEP, ratio)


def figures():
    warnings.simplefilter("ignore")
    for name, build, seconds in (("healthy", gpt2, 60), ("tiny MLP", tiny_mlp, 10)):
        yield Figure(f"{name}: a function mode that records nothing, and norms", STEP, floor(*build()))
        yield from ablations(name, build, seconds)
    yield from phases("healthy", gpt2, 80)
    for name in ("a NaN", "a zero"):
        yield from phases(name, partial(gpt2, FAULTS[name]), 30)
    yield from phases("tiny MLP", tiny_mlp, 1000)
    yield from value_and_grad_phases(200)
