"""The tests of range again, on a QR that squares the entries as they are, as a GPU's does."""

import numpy as np
import pytest

import jaxest
from jaxest.core import route
from tests.core.test_accuracy import test_data_whose_squares_leave_the_range  # noqa: F401
from tests.references import assert_close, normal


def unscaled_qr(A):
    R, Q, k = A.copy(), np.eye(len(A), dtype=A.dtype), min(A.shape)
    for j in range(k):
        v = R[j:, j].copy()
        if v[1:].any():
            v[0] += np.sqrt(np.vdot(v, v).real) * (np.sign(v[0]) or 1)
            scaled = 2 * v.conj() / np.vdot(v, v)
            R[j:] -= np.outer(v, scaled @ R[j:])
            Q[:, j:] -= np.outer(Q[:, j:] @ v, scaled)
    return Q[:, :k], np.triu(R[:k])


@pytest.fixture(autouse=True)
def _as_on_a_card(monkeypatch):
    monkeypatch.setattr(route, "HOST", route.REDOING)
    monkeypatch.setattr(np.linalg, "qr", unscaled_qr)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e25), ("f8", 1e200)])
def test_long_columns_of_any_size_under_a_prior(rng, dtype, size):
    X, y = normal(rng, 200, 3, dtype=dtype), normal(rng, 200, dtype=dtype)
    units = np.array([size, 1, 1 / size], dtype)
    flat = jaxest.Diagonal(np.array([np.inf, 1, np.inf], dtype))
    expected = np.linalg.solve(X.T @ X + np.diag([0, 1, 0]), X.T @ y)
    fit = jaxest.lmmse(X * units, y, noise=1, prior=flat)
    assert_close(fit.coef * units, expected, 100 * np.finfo(dtype).eps)
