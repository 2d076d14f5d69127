"""Error covariances that hold when the noise variances are not the ones assumed."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxest.core.compress import compress
from jaxest.core.dense import finite, hermitian
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import abs2
from jaxest.core.types import Rows, used, weighted
from jaxest.fit import Fit
from jaxest.inference.uncertainty import Factored


def with_robust_errors(
    fit: Fit,
    rows: Rows,
    kind: str,
    codes: Array | None = None,
    reduce: Callable[[Rows], Rows] = compress,
) -> Fit:
    """C (Σ w²|r|² xᴴx) C, from a second pass. In a long table, `codes` gives each row's problem."""
    plain = fit._uncertainty
    assert isinstance(plain, Factored)
    F, X, w = plain.root(None), finite(rows.X), rows.weight(rows.y.dtype)
    # Residuals relative to their norm keep their squares in range.
    rss, norm = jax.lax.stop_gradient((fit.rss, fit._residual_norm))
    size = finite(jnp.sqrt(rss) if norm is None else norm)
    size = jnp.where(size > 0, size, 1)[..., None]
    if codes is None:
        Q, residual = matmul(X, F), (finite(rows.y) - matvec(X, finite(fit.coef))) / size
    else:
        Q = matvec(F.mT[codes], X)
        residual = (finite(rows.y) - (X * finite(fit.coef)[codes]).sum(-1)) / size[codes, 0]
    w = None if w is None else jnp.where(w > 0, finite(w), 0)
    squares = weighted(w, weighted(w, abs2(used(w, residual))))
    if kind in ("HC2", "HC3"):
        # A row that fixes its own fit has no residual to judge its variance by.
        slack = 1 - weighted(w, abs2(used(None if w is None else w[..., None], Q)).sum(-1))
        own = slack < 16 * jnp.finfo(slack.dtype).eps
        squares = jnp.where(
            own, jnp.nan, squares / jnp.where(own, 1, slack) ** (1 if kind == "HC2" else 2)
        )
    meat = reduce(Rows(Q, jnp.zeros(Q.shape[:-1], Q.dtype), squares))
    assert meat.status is not None
    if kind == "HC1":
        size *= jnp.sqrt(fit.nobs.astype(size.dtype) / jnp.maximum(fit.dof, 1))[..., None]
    # The last row of the triangle is the response's, which is zero.
    root = matmul(F, hermitian(meat.X[..., :-1, :])) * size[..., None]
    root = jnp.where((meat.status == 0)[..., None, None], root + plain.columns(null=True), jnp.nan)
    return dataclasses.replace(fit, _uncertainty=Factored(root, plain.rank, None), _robust=True)
