"""Symbolic sparse gradients and SciPy matrices, made dense."""

from __future__ import annotations

import sys
from typing import Any

from gradbridge.plugin import DenseRequest
from gradbridge_theano.recognition import is_disconnected, is_null, is_sparse, library_of


def densified(gradient: Any, request: DenseRequest) -> Any:
    if name := library_of(gradient):
        return _symbolic(name, gradient, request)
    sparse = sys.modules.get("scipy.sparse")
    if sparse is None or not sparse.issparse(gradient):
        return None
    request.reserve(gradient.shape, gradient.dtype.itemsize)
    _check_indices(gradient, request)
    # A column-major result is the cheaper one for CSC, and is what SciPy chooses.
    return gradient.toarray()


def _symbolic(name: str, gradient: Any, request: DenseRequest) -> Any:
    import numpy as np  # Not at the top: this module is loaded before a watched script sets its threads.

    from gradbridge_theano.internals import library_named
    from gradbridge_theano.parameters import shape_of

    if is_null(gradient):
        raise request.error(f"it is undefined ({gradient.type.why_null.strip().rstrip('.')})")
    if is_disconnected(gradient):
        return request.densify(None, like=request.like)
    if not is_sparse(gradient):
        return gradient
    shape = shape_of(request.like if library_of(request.like) else gradient, {})
    request.reserve(shape, np.dtype(gradient.type.dtype).itemsize)
    return library_named(name).dense_from_sparse(gradient)


def _check_indices(matrix: Any, request: DenseRequest) -> None:
    """SciPy would write outside the result. Its own check changes the matrix."""
    if matrix.format == "coo":
        axes = zip(getattr(matrix, "coords", None) or (matrix.row, matrix.col), matrix.shape, strict=True)
    elif matrix.format in ("csr", "csc", "bsr"):
        pointers = matrix.indptr
        if pointers[0] != 0 or pointers[-1] > len(matrix.indices) or (pointers[1:] < pointers[:-1]).any():
            raise request.error("its index pointers are out of order or out of range")
        width = matrix.shape[0 if matrix.format == "csc" else -1] // getattr(matrix, "blocksize", (1, 1))[1]
        axes = zip([matrix.indices[: pointers[-1]]], [width], strict=True)
    else:
        return
    for indices, size in axes:
        # Seen as unsigned, a negative index is a large one, so one pass finds both kinds.
        if indices.size and indices.view(f"u{indices.itemsize}").max() >= size:
            bad = indices[(indices < 0) | (indices >= size)][0]
            raise request.error(f"the index {bad} is out of range for the shape {matrix.shape}")
