import pytest
import torch

import gradbridge
from tests.forms import (
    SHAPE,
    check_form,
    check_huge_table,
    check_limit,
    check_many_repeats,
    check_numbers_as_limits,
    check_overflowing_repeats,
    check_tuples,
)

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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("make", [rows, elements])
def test_half_precision_repeats_are_summed_in_single_precision(make, dtype):
    check_many_repeats(lambda entries: make(entries).to(dtype))


def test_half_precision_sums_stay_differentiable():
    values = torch.ones(3, 2, dtype=torch.bfloat16, requires_grad=True)
    gradient = torch.sparse_coo_tensor([[1, 1, 0]], values, (4, 2))
    (gradbridge.densify(gradient).sum() + gradbridge.coalesce(gradient).values().sum()).backward()
    assert (values.grad == 2).all()


@pytest.mark.parametrize(
    "make_limit",
    [
        torch.tensor,
        lambda number: torch.tensor(number, dtype=torch.float64),
        lambda number: torch.tensor([number], dtype=torch.float16),
        lambda number: torch.nn.Parameter(torch.tensor(number, dtype=torch.bfloat16)),
    ],
)
def test_a_tensor_as_the_limit(make_limit):
    check_limit(torch.from_numpy, make_limit)


def test_numbers_as_limits():
    check_numbers_as_limits(torch.from_numpy)


def test_tuples_of_parameters():
    check_tuples(lambda values: torch.nn.Parameter(torch.from_numpy(values), False), torch.from_numpy)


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
