"""The stand-ins for cuSOLVER, against LAPACK."""

import jax
import numpy as np
import pytest

from jaxest.core.portable import batched
from jaxest.core.primitive import library_settings
from tests.references import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")


def matrices(rng, n, p, dtype):
    A = normal(rng, 6, n, p, dtype=dtype)
    A[0, :, 1], A[1, :, 0], A[2], A[3] = A[0, :, 0], 0, 0, np.eye(n, p)
    A[4] *= np.geomspace(1, 10 * np.finfo(dtype).eps, p)
    return A


@pytest.mark.parametrize(("n", "p", "dtype"), [(130, 20, "f4"), (9, 12, "c16")])
def test_qr(rng, n, p, dtype):
    A, tolerance = matrices(rng, n, p, dtype), 20 * np.finfo(dtype).eps
    with library_settings():
        Q, R = map(np.asarray, jax.jit(batched.qr)(A))
    assert_close(Q @ R, A, tolerance)
    assert_close(Q.conj().mT @ Q, np.tile(np.eye(min(n, p)), (6, 1, 1)), tolerance)
    assert not np.tril(R, -1).any()


@pytest.mark.parametrize(("n", "p", "dtype"), [(40, 40, "f4"), (66, 33, "c16")])
def test_svd(rng, n, p, dtype):
    A, tolerance = matrices(rng, n, p, dtype), 50 * np.finfo(dtype).eps
    U, values, Vh = map(np.asarray, jax.jit(batched.svd)(A))
    assert_close(values, np.linalg.svdvals(A), tolerance)
    assert_close(U * values[:, None] @ Vh, A, tolerance)
    assert_close(Vh @ Vh.conj().mT, np.tile(np.eye(p), (6, 1, 1)), tolerance)
    assert_close(U[4].conj().T @ U[4], np.eye(p), tolerance)
    assert values[0, -1] < 4 * np.finfo(dtype).eps * values[0, 0]
