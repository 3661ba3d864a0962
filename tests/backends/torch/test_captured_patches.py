"""Whatever a script takes from PyTorch during a watch compiles, warns and pickles as it does alone."""

import copy
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge
from tests.backends.torch.test_harmless import needs_torchscript, plain_and_watched
from tests.backends.torch.test_watch import batch, mlp

pytestmark = pytest.mark.filterwarnings("error::gradbridge.GradbridgeWarning")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


class Breaking(torch.autograd.Function):
    """The compiler cannot take it whole, and compiles the parts of its forward method."""

    @staticmethod
    def forward(context, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    @staticmethod
    def backward(context, gradient):
        return gradient


def in_place(model, **options):
    model.compile(fullgraph=True, **options)
    return model


def copied(model, **options):
    return in_place(pickle.loads(pickle.dumps(copy.deepcopy(model))), **options)


def bound_apply(model, **options):
    square = Square.apply
    return torch.compile(lambda x: square(model(x)), fullgraph=True, **options)


def apply_alone(model, **options):
    square = torch.compile(Square.apply, fullgraph=True, **options)
    return lambda x: square(model(x))


def apply_at_a_break(model, **options):
    return torch.compile(lambda x: Breaking.apply(model(x)), **options)


def bound_call(model, **options):
    return torch.compile(model.__call__, fullgraph=True, **options)


def imported_clip(model, **options):
    from torch.nn.utils import clip_grad_value_

    clip = torch.compile(lambda: clip_grad_value_(list(model.parameters()), 0.1), **options)
    return lambda x: (model(x), model[0].weight.grad is None or clip())[0]


def in_another_thread(model, **options):
    compiled = torch.compile(copy.deepcopy(model), fullgraph=True, **options)

    def forward(x):
        thread = threading.Thread(target=compiled, args=(x,))
        thread.start()
        thread.join()
        return model(x)

    return forward


def in_a_checkpoint(model, **options):
    compiled = in_place(model, **options)
    return lambda x: checkpoint(compiled, x, use_reentrant=False)


class Net(nn.Sequential):
    def forward(self, x):  # The compiler passes over the code of PyTorch's own layers.
        return super().forward(x).tanh()


COMPILATIONS = [
    in_place,
    copied,
    bound_apply,
    apply_alone,
    apply_at_a_break,
    bound_call,
    imported_clip,
    in_another_thread,
    in_a_checkpoint,
]


def compiled_training(compilation):
    """Gives the training, which gives its losses and the operations of each graph that was compiled."""
    torch.compiler.reset()
    graphs, model = [], Net(*mlp())

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    forward = compilation(model, backend=backend)
    optimizer = torch.optim.SGD((forward if isinstance(forward, nn.Module) else model).parameters(), 0.1)

    def train():
        losses = []
        for _ in range(12):
            loss = forward(batch()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, graphs

    return train


@pytest.mark.parametrize("compilation", COMPILATIONS)
def test_the_same_graphs_are_compiled_during_a_watch_and_after_it(compilation):
    def frames_compiled():
        return len(torch._dynamo.convert_frame.input_codes.seen)

    compiled_training(compilation)()  # The first run may import a module, whose frames the compiler counts.
    plain, watched = plain_and_watched(lambda: (compiled_training(compilation)(), frames_compiled()))
    assert watched == plain and plain[1]
    torch.manual_seed(0)
    with gradbridge.watch():
        train = compiled_training(compilation)
    assert train() == plain[0]


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_takes_a_function_that_was_imported_by_name():
    def program():
        from torch.autograd import grad

        def slope(x):
            return grad([x.square().sum()], [x])[0]

        return torch.jit.script(slope)(batch().requires_grad_())

    assert torch.equal(*plain_and_watched(program))


@pytest.mark.parametrize("level", range(2, 7))
def test_a_warning_from_the_scripts_own_code_keeps_its_place(level):
    def warn(*_):
        warnings.warn("from the script's code", stacklevel=level)

    class Talkative(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            warn()
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            warn()
            return gradient

    class Optimizer(torch.optim.SGD):
        def add_param_group(self, group):
            warn()
            super().add_param_group(group)

    def train():
        model = nn.Linear(4, 1)
        model.register_forward_hook(warn)
        model.weight.register_hook(warn)
        model.register_state_dict_pre_hook(warn)
        model.register_load_state_dict_post_hook(warn)
        optimizer = Optimizer(model.parameters(), 0.01)
        optimizer.register_step_pre_hook(warn)
        for _ in range(12):
            optimizer.zero_grad()
            Talkative.apply(model(batch())).square().mean().backward()
            optimizer.step()
        model.load_state_dict(model.state_dict())

    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            (lambda: (lambda: (lambda: train())())())()  # Enough frames that are the same in both runs.
        return [(each.filename, each.lineno) for each in caught]

    plain, watched = plain_and_watched(program)
    assert watched == plain != []
