"""Compressed rows keep each problem's Gram matrix, and norms keep their range."""

import jax
import numpy as np
import pytest

from jaxest import Status
from jaxest.core.compress import compress
from jaxest.core.sums import length
from jaxest.core.types import Rows
from tests.references import assert_close, normal

pytestmark = pytest.mark.usefixtures("each_route", "x64")


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f8", 1e200), ("c16", 1e200)])
def test_many_narrow_problems_at_any_rank_and_range(rng, dtype, size):
    A = normal(rng, 32, 9, 4, dtype=dtype)
    w = rng.uniform(0.1, 1, (32, 9)).astype(A.real.dtype)
    A[0, :, 1], A[1, :, 0], A[2, :, 3], A[3], w[4, 2:] = A[0, :, 0], 0, A[2, :, 1], 0, 0
    w[5, :2] = np.finfo(dtype).eps ** -2
    scales = (size ** rng.integers(-1, 2, (32, 1, 4))).astype(w.dtype)
    given = np.where(w[..., None] > 0, A * scales, np.nan)
    given[6, 0, 0], w[7, 1] = np.inf, -1
    X, y, _, _, status, _ = jax.jit(compress)(Rows(given[..., :3], given[..., 3], w))
    assert status.tolist() == [0] * 6 + [Status.NONFINITE, Status.INVALID_COVARIANCE] + [0] * 24
    for i in np.flatnonzero(status == 0):
        T, rows = np.column_stack([X[i], y[i]]) / scales[i], np.sqrt(w[i, :, None]) * A[i]
        assert_close(T.conj().T @ T, rows.conj().T @ rows, 20 * np.finfo(dtype).eps)
        # A Gram matrix hides the small singular values.
        values = np.linalg.svdvals(rows.astype(complex))
        assert_close(np.linalg.svdvals(T.astype(complex)), values, 20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("axes", "size"), [((0, None), 3), ((None, 0), 3), ((None, 0), 1)])
@pytest.mark.parametrize("shared", [False, True])
def test_vmap_batches_a_triangle_and_its_derivative_alike(rng, axes, size, shared):
    shapes = [(1, 9, 2), (5, 9)]
    arrays = [normal(rng, *[size] * (axis == 0), *s) for s, axis in zip(shapes, axes, strict=True)]
    mapped = jax.vmap(jax.jit(lambda X, y: compress(Rows(X, y), shared=shared)), axes)
    for function in mapped, lambda *a: jax.jvp(mapped, a, a)[0]:
        triangle = jax.eval_shape(function, *arrays)
        assert triangle.nobs.shape == triangle.R.shape[:2] == (size, 1 if shared else 5)
    jax.jit(lambda *a: jax.jvp(mapped, a, a)).lower(*arrays)


@pytest.mark.parametrize("n", [1, 1025])
def test_a_norm_whose_last_block_is_one_number(n):
    for value in 0, 1e-200, 3, 1e200:
        x = np.zeros(n)
        x[-1] = value
        assert_close(jax.jit(length)(x), value, 1e-15)
