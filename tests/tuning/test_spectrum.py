import jax
import numpy as np
import pytest

from jaxest.tuning.spectrum import spectrum
from tests.references import assert_close, normal


@pytest.mark.parametrize(("q", "dtype"), [(1, "f8"), (3, "c16"), (4, "f8"), (7, "f8")])
def test_rotations_give_the_evidence_of_every_variance(x64, rng, q, dtype):
    X, y = normal(rng, 40, q, q, dtype=dtype), normal(rng, 40, q, dtype=dtype)
    X[0], X[1], X[2, 0], X[3, :, 0] = 0, np.linalg.qr(X[1])[0], 0, X[3, :, -1]
    X[4] *= np.geomspace(1, 1e-6, q)
    spoilt = np.concatenate([X[:-1], np.full_like(X[-1:], np.nan)])  # must not stop the others
    gains, squares = (a[:-1] for a in jax.jit(jax.vmap(spectrum))(spoilt, y))
    X, y = X[:-1], y[:-1]
    assert_close(np.sort(gains), np.linalg.svdvals(X)[:, ::-1] ** 2, 1e-14)
    for variance in 0, 0.1, 100:
        solved = np.linalg.solve(np.eye(q) + variance * X @ X.conj().mT, y[..., None])[..., 0]
        assert_close((squares / (1 + variance * gains)).sum(1), np.vecdot(y, solved).real, 1e-12)
