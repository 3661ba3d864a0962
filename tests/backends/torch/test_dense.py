"""densify against NumPy references, and value_and_grad."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbridge
from tests.across.programs import seeded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
generators = st.integers(0, 2**32).map(np.random.default_rng)
LAYOUTS = [torch.strided, torch.jagged]


@seeded(60)
@given(generators, st.integers(1, 3), st.integers(0, 2), st.integers(0, 12))
def test_coo(rng, sparse_axes, dense_axes, count):
    shape = tuple(rng.integers(1, 4, sparse_axes + dense_axes))
    indices = np.stack([rng.integers(0, size, count) for size in shape[:sparse_axes]])
    values = rng.normal(size=(count, *shape[sparse_axes:]))
    expected = np.zeros(shape)
    np.add.at(expected, tuple(indices), values)
    sparse = torch.sparse_coo_tensor(torch.tensor(indices), torch.tensor(values), shape)
    np.testing.assert_allclose(gradbridge.densify(sparse, to="numpy"), expected)
    assert np.array_equal(sparse._values(), values)


@seeded(60)
@given(generators, st.sampled_from([torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]))
def test_compressed(rng, layout):
    shape = 2 * rng.integers(1, 4), 3 * rng.integers(1, 4)
    expected = rng.normal(size=shape) * (rng.random(shape) < rng.random())
    blocks = (2, 3) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    sparse = torch.tensor(expected).to_sparse(layout=layout, blocksize=blocks)
    assert np.array_equal(gradbridge.densify(sparse, to="numpy"), expected)


@seeded(60)
@given(generators, st.lists(st.integers(0, 4), min_size=1, max_size=4), st.sampled_from(LAYOUTS))
def test_nested(rng, lengths, layout):
    rows = [rng.normal(size=(length, 2)) for length in lengths]
    expected = np.zeros((len(rows), max(lengths), 2))
    for index, row in enumerate(rows):
        expected[index, : len(row)] = row
    nested = torch.nested.nested_tensor([torch.tensor(row) for row in rows], layout=layout)
    dense = gradbridge.densify(nested)
    assert np.array_equal(dense, expected)
    assert np.array_equal(gradbridge.ragged_mask(nested), expected != 0)
    back = gradbridge.to_ragged(dense, nested)
    assert back.layout == layout and all(map(np.array_equal, back.unbind(), rows))


def test_jagged_with_gaps_and_transposed():
    padded = torch.arange(1.0, 25).reshape(2, 4, 3)
    gaps = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([2, 1]), layout=torch.jagged)
    expected = torch.stack([padded[0, 1:3], padded[1, :2] * torch.tensor([[1], [0]])])
    assert torch.equal(gradbridge.densify(gaps), expected)
    turned = gaps.contiguous().transpose(1, 2)
    assert torch.equal(gradbridge.densify(turned), expected.transpose(1, 2))
    assert torch.equal(gradbridge.to_ragged(expected.transpose(1, 2), turned).values(), turned.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
@pytest.mark.parametrize("form", ["coo", "csr", *LAYOUTS], ids=str)
def test_dtype_is_kept_and_numpy_is_exact(dtype, form):
    values = torch.tensor([[1.0078125, 3e4], [0, -2]]).to(dtype) * (1j if dtype.is_complex else 1)
    if form in LAYOUTS:
        gradient = torch.nested.nested_tensor(list(values), layout=form)
    else:
        gradient = values.to_sparse() if form == "coo" else values.to_sparse_csr()
    assert gradbridge.densify(gradient).dtype == dtype
    assert np.array_equal(gradbridge.densify(gradient, to="numpy").astype(complex), values.tolist())


def test_stays_differentiable():
    values = torch.ones(3, 2, requires_grad=True)
    forms = [torch.sparse_coo_tensor([[1, 1, 0]], values, (4, 2)), values.to_sparse_csr()]
    forms += [torch.nested.as_nested_tensor([values[:1], values[1:]], layout=layout) for layout in LAYOUTS]
    sum(dense.sum() for dense in gradbridge.densify(forms)).backward()
    assert torch.equal(values.grad, torch.full((3, 2), 4.0))


def test_like_a_model_and_pairs():
    model = nn.Sequential(
        nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1), nn.Linear(1, 1).requires_grad_(False)
    )
    model[0](torch.tensor([1, 1])).sum().backward()
    dense = gradbridge.densify([p.grad for p in model.parameters()], like=model)
    assert [tuple(g.shape) for g in dense] == [tuple(p.shape) for p in model.parameters()]
    assert len(gradbridge.densify([p.grad for p in model[:2].parameters()], like=model)) == 3
    ((gradient, variable),) = gradbridge.densify([(model[0].weight.grad, model[0].weight)])
    assert variable is model[0].weight and gradient[1, 0] == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.sparse_coo_tensor([[0, 9]], [1.0, 2.0], (3,)), "index 9 is out of range"),
        (lambda: torch.sparse_coo_tensor([[-1]], [1.0], (3,)), "index -1 is out of range"),
        (lambda: torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 3)), "index 7 is out of range"),
        (lambda: torch.sparse_csr_tensor([0, 5], [1], [1.0], (1, 3)), "compressed indices"),
        (lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)), "max_bytes"),
    ],
)
def test_refusals_name_the_parameter(make, message):
    with pytest.raises(gradbridge.DensifyError, match=f"'table'.*{message}"):
        gradbridge.densify({"table": make()})


def embedding_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.BatchNorm1d(4), nn.Linear(4, 1))


def fit(model):
    return (model(torch.tensor([1, 1, 2, 5])) - torch.tensor([[1.0], [1], [0], [2]])).square().mean()


def test_value_and_grad_trains_with_a_dense_optimizer():
    model, reference = embedding_model(), embedding_model()
    fit(reference).backward()
    first, grads = gradbridge.value_and_grad(fit, model)
    torch.testing.assert_close(
        dict(grads), {name: p.grad.to_dense() for name, p in reference.named_parameters()}
    )
    assert model[1].num_batches_tracked == 1 and model[0].weight.grad is None
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(60):
        value, grads = gradbridge.value_and_grad(fit, model)
        for gradient, parameter in grads.pairs():
            parameter.grad = gradient
        optimizer.step()
    assert value < first / 50


def test_value_and_grad_sees_through_the_zeros_of_round():
    def rounded(model):
        return model[2](model[:2](torch.tensor([1, 2])).round()).sum()

    with pytest.raises(gradbridge.GradientError, match="non_differentiable"):
        gradbridge.value_and_grad(rounded, embedding_model())
    grads = gradbridge.value_and_grad(rounded, embedding_model(), missing="none")[1]
    assert [name for name, gradient in grads.items() if gradient is not None] == ["2.weight", "2.bias"]


def test_a_new_loss_object_does_not_inherit_the_cut_of_a_freed_one():
    class Loss:
        def __init__(self, silence):
            self.silence = silence

        def __call__(self, params):
            return self.silence(params["w"]).sum()

    params = {"w": torch.full((2,), -1.0, requires_grad=True)}
    for _ in range(20):  # CPython soon puts a new object at the address of a freed one.
        for silence, is_cut in [(torch.round, True), (torch.relu, False)]:
            grads = gradbridge.value_and_grad(Loss(silence), params, missing="none")[1]
            assert (grads["w"] is None) == is_cut


def test_computed_terms_are_not_kept_alive_by_a_dead_unit():
    params = {"w": torch.full((2,), -1.0, requires_grad=True)}
    terms = {"fit": params["w"].relu().sum()}
    held = weakref.ref(terms["fit"])
    gradbridge.value_and_grad(terms, params)
    del terms
    gc.collect()
    assert held() is None


class Round(nn.Module):
    def forward(self, h):
        return h.round()


@pytest.mark.parametrize("order", [1, -1])
def test_two_models_with_one_loss_function_are_judged_apart(order):
    def loss(model):
        return model(torch.ones(2)).sum()

    for silence, is_cut in [(Round(), True), (nn.Threshold(99, 0), False)][::order]:
        grads = gradbridge.value_and_grad(loss, nn.Sequential(nn.Linear(2, 2), silence), missing="none")[1]
        assert (grads["0.weight"] is None) == is_cut


def test_a_remembered_cut_is_checked_again_before_it_raises():
    def loss(model):
        return model(torch.ones(2)).sum()

    model = nn.Sequential(nn.Linear(2, 2), Round())
    with pytest.raises(gradbridge.GradientError):
        gradbridge.value_and_grad(loss, model)
    model[1] = nn.Threshold(99, 0)
    assert not gradbridge.value_and_grad(loss, model)[1]["0.weight"].any()


def test_value_and_grad_with_terms_aux_and_a_reentrant_checkpoint():
    def loss(model):
        h = checkpoint(model[2], model[:2](torch.tensor([1, 2])), use_reentrant=True)
        return {"fit": h.exp().sum(), "one": torch.ones(())}, h

    model = embedding_model()
    (value, aux), grads = gradbridge.value_and_grad(loss, model, has_aux=True)
    torch.testing.assert_close(value, aux.exp().sum() + 1)
    torch.testing.assert_close(grads["2.bias"][0], aux.exp().sum())
    assert model[2].bias.grad is None
