"""JAX traces the algebra that Numba compiles, as a GPU's kernel must."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxest.core import algebra
from tests.references import assert_close, normal


class Entries:
    """A matrix of traced values, with the indexing that `core.entries` describes."""

    def __init__(self, rows, is_block=False):
        self.rows, self.is_block = [list(row) for row in rows], is_block
        self.shape = len(self.rows), len(self.rows[0])

    def __getitem__(self, index):
        if isinstance(index, tuple):
            return self.rows[index[0]][index[1]]
        return jnp.stack(self.rows[index]) if self.is_block else self.rows[0][index]

    def __setitem__(self, index, value):
        if self.is_block and not isinstance(index, tuple):
            self.rows[index] = list(value)
        else:
            i, j = index if isinstance(index, tuple) else (0, index)
            self.rows[i][j] = value


def test_rows_to_a_posterior(rng, x64):
    X, y, L = (normal(rng, *shape, dtype=complex) for shape in [(5, 6, 2), (5, 6), (2, 2)])

    @jax.jit
    def posterior(X, y):
        def zeros(*shape):
            return Entries(jnp.zeros((*shape, 5), complex))

        def responses(T):
            return Entries([row[2:] for row in T.rows])

        columns, halves = jnp.concatenate([X, y[..., None]], -1).T, [zeros(3, 3), zeros(3, 3)]
        for T, rows in zip(halves, jnp.split(columns, 2, axis=1), strict=True):
            algebra.absorb(T, block := Entries(rows, is_block=True), 0, True)
        algebra.merge(T := halves[0], halves[1], 0, block)
        P, z, F = zeros(3, 3), zeros(1, 2), zeros(2, 2)
        algebra.add_prior(T, responses(T), Entries(L), Entries([[0.0] * 2]), False, P, zeros(1, 3))
        algebra.substitute(P, responses(P), z)
        algebra.invert(P, F)
        return L @ jnp.array(z.rows[0]), jnp.einsum("ij,jkb->bik", L, jnp.array(F.rows))

    coef, F = posterior(X, y)
    cov = np.linalg.inv(X.conj().mT @ X + np.linalg.inv(L @ L.conj().T))
    assert_close(F @ F.conj().mT, cov)
    assert_close(coef.T, (cov @ X.conj().mT @ y[..., None])[..., 0])
