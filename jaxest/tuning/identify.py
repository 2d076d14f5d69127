"""Whether a pool's designs determine all that was learned from it."""

import jax.numpy as jnp
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import abs2, hermitian, real_diagonal
from jaxest.core.sums import length
from jaxest.tuning.evidence import Data, Model, Pool
from jaxest.tuning.families import Custom, Structured

EXACT = 16  # varying coefficients up to which the Fisher information is formed


def undetermined_mean(pool: Pool, model: Model) -> Array:
    """Which coefficients' means no design sees."""
    null = (pool.basis @ pool.unseen) * length(pool.root.T)[:, None]
    sizes = length(null)
    visible = sizes > model.eps**0.5 * sizes.max()
    return (
        visible & (jnp.arange(len(sizes)) >= model.given) & (real_diagonal(pool.unseen).sum() > 0.5)
    )


def prior_is_determined(family: Structured | Custom, data: Data, pool: Pool, model: Model) -> Array:
    """Whether every change of the prior and the scale changes some problem's covariance."""
    q = model.varying
    if q > EXACT:
        # Necessary only: each variance needs its column, and each covariance two in one problem.
        present = (abs2(data.X[..., :q]).sum(1) > 0).astype(float)
        together = model.total(present.T @ present) > 0
        kind = getattr(family, "kind", "custom")
        if kind == "full":
            return together.all() & (real_diagonal(pool.unseen)[:q].sum() < 0.5)
        return jnp.diag(together).all() if kind == "diagonal" else together.any()

    X, span = pool.columns[..., :q], family.span().astype(pool.columns.dtype)
    grams, counts = hermitian(X) @ X, pool.counts.astype(X.dtype) / pool.size
    flat = span.reshape(len(span), -1)
    # An orthonormal basis of the span, which drops parameters that say the same thing twice.
    Q, R = linalg.qr(jnp.concatenate([flat.real, flat.imag], 1).T / _nonzero(length(flat)))
    values, V = linalg.svd(R.T)
    directions, kept = (Q @ V).T, values > 1e-13
    span = (
        directions[:, : q * q] + (1j * directions[:, q * q :] if jnp.iscomplexobj(X) else 0)
    ).reshape(-1, q, q)
    pairs = model.total(jnp.einsum("b,bij,bkl->ijkl", counts, grams, grams))
    fisher = jnp.real(jnp.einsum("ijkl,ajk,cli->ac", pairs, span, span))
    if model.learn_scale:
        with_scale = jnp.real(model.total(jnp.einsum("b,bij,aji->a", counts, grams, span)))
        fisher -= jnp.outer(with_scale, with_scale) * pool.size / pool.nobs
    fisher = jnp.where(kept[:, None] & kept, fisher, jnp.eye(len(kept)))
    return linalg.eigh(fisher)[0][0] > 1e-10


def _nonzero(sizes: Array) -> Array:
    return jnp.where(sizes > 0, sizes, 1)
