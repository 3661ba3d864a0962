import pytest
import torch

import gradbridge
from tests.forms import SHAPE, check_form, check_huge_table, check_overflowing_repeats

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant).*:UserWarning")


def dense(entries):
    return torch.from_numpy(entries.dense())


def rows(entries):
    return torch.sparse_coo_tensor(entries.rows[None], torch.from_numpy(entries.values), SHAPE)


def elements(entries):
    *indices, values = map(torch.from_numpy, entries.elements())
    return torch.sparse_coo_tensor(torch.stack(indices), values, SHAPE)


FORMS = {
    "dense": dense,
    "rows": rows,
    "elements": elements,
    "csr": lambda entries: dense(entries).to_sparse_csr(),
    "csc": lambda entries: dense(entries).to_sparse_csc(),
    "bsr": lambda entries: dense(entries).to_sparse_bsr((1, 3)),
    "bsc": lambda entries: dense(entries).to_sparse_bsc((5, 1)),
    "nested": lambda entries: torch.nested.nested_tensor(list(dense(entries))),
    "jagged": lambda entries: torch.nested.nested_tensor(list(dense(entries)), layout=torch.jagged),
    "mkldnn": lambda entries: dense(entries).to_mkldnn(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form(form):
    stored = (lambda tensor: tensor.values().numpy()) if form in ("rows", "elements") else None
    check_form(FORMS[form], stored=stored, form=lambda tensor: (tensor.layout, tensor.is_nested))


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
@pytest.mark.parametrize("make", [dense, rows])
def test_other_dtypes(make, dtype):
    check_form(make, dtype=dtype)


def test_a_table_is_never_made_dense():
    check_huge_table(lambda rows, values, shape: torch.sparse_coo_tensor(rows[None], values, shape))


def test_repeats_that_overflow():
    check_overflowing_repeats(rows)


def test_ragged_rows_with_gaps_count_only_their_own_values():
    values = torch.tensor([[3.0], [torch.nan], [4.0]])
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 3]), torch.tensor([1, 1]))
    clipped, norm = gradbridge.clip_by_global_norm(jagged, 2.5)
    assert norm == 5 and gradbridge.all_finite(jagged)
    assert gradbridge.densify(clipped).flatten().tolist() == [1.5, 2]


def test_mixed_dtypes_pairs_and_arrays():
    parameter = torch.nn.Parameter(torch.full((1,), 99.0))
    grads = [
        (torch.tensor([3.0], dtype=torch.bfloat16), parameter),
        torch.tensor(4.0).double(),
        torch.zeros(1).numpy(),
    ]
    ((half, same), double, array), norm = gradbridge.clip_by_global_norm(grads, torch.tensor(2.5))
    assert (half.item(), half.dtype, double.item(), double.dtype) == (1.5, torch.bfloat16, 2, torch.float64)
    assert norm == 5 and same is parameter and not torch.is_tensor(array)


def test_it_is_differentiable_and_works_under_vmap_and_compile():
    def clipped(gradient):
        return gradbridge.clip_by_global_norm([gradient], 1.0)[0][0]

    batch = torch.tensor([[3.0, 4.0], [0.3, 0.4]])
    torch.testing.assert_close(torch.vmap(clipped)(batch), torch.tensor([[0.6, 0.8], [0.3, 0.4]]))
    torch.testing.assert_close(torch.compile(clipped, backend="eager")(batch[0]), torch.tensor([0.6, 0.8]))
    assert torch.autograd.gradcheck(clipped, batch[0].double().requires_grad_())
