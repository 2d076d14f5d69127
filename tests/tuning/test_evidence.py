import jax
import jax.numpy as jnp
import numpy as np

from jaxest.tuning.evidence import Data, Model, gather
from tests.references import assert_close, normal


def test_a_large_pool_has_one_basis_whatever_the_signs_of_its_rows(x64, rng):
    """The optimum is found in that basis, and differentiated in it through another QR."""
    X, y = normal(rng, 4000, 3, 2), normal(rng, 4000, 3)

    @jax.jit
    def basis(X):
        data = Data(X, y, jnp.ones(4000), jnp.array(12000.0), jnp.zeros(()))
        return gather(data, Model(2, 0, False, True, 2e-16)).basis

    expected = np.linalg.inv(np.linalg.cholesky((X.mT @ X).mean(0), upper=True))
    assert_close(basis(X), expected)
    assert_close(basis(-X), expected)
