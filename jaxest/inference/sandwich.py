"""Error covariances that hold when the noise variances are not the ones assumed."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxest.core.arrays import abs2, constant, finite, hermitian, namespace
from jaxest.core.compress import compress
from jaxest.core.product import matmul, matvec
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
    xp, plain = namespace(fit.coef), fit._uncertainty
    assert isinstance(plain, Factored)
    F, X, w = plain.root(None), finite(rows.X), rows.weight()
    # Residuals relative to their norm keep their squares in range.
    assert fit._residual_norm is not None
    size = finite(constant(fit._residual_norm))
    size = xp.where(size > 0, size, 1)[..., None]
    if codes is None:
        Q, residual = matmul(X, F), (finite(rows.y) - matvec(X, finite(fit.coef))) / size
    else:
        Q = matvec(F.mT[codes], X)
        residual = (finite(rows.y) - (X * finite(fit.coef)[codes]).sum(-1)) / size[codes, 0]
    w = None if w is None else xp.where(w > 0, finite(w), 0)
    squares = weighted(w, weighted(w, abs2(used(w, residual))))
    if kind in ("HC2", "HC3"):
        # A row that fixes its own fit has no residual to judge its variance by.
        slack = 1 - weighted(w, abs2(used(None if w is None else w[..., None], Q)).sum(-1))
        own = slack < 16 * np.finfo(slack.dtype).eps
        squares = xp.where(
            own, xp.nan, squares / xp.where(own, 1, slack) ** (1 if kind == "HC2" else 2)
        )
    meat = reduce(Rows(Q, xp.zeros(Q.shape[:-1], Q.dtype), squares))
    assert meat.status is not None
    if kind == "HC1":
        size = (
            size
            * xp.sqrt(fit.nobs.astype(size.dtype) / xp.maximum(fit.dof, 1).astype(size.dtype))[
                ..., None
            ]
        )
    # The last row of the triangle is the response's, which is zero.
    root = matmul(F, hermitian(meat.X[..., :-1, :])) * size[..., None]
    root = xp.where((meat.status == 0)[..., None, None], root + plain.columns(null=True), xp.nan)
    return dataclasses.replace(fit, _sandwich=Factored(root, plain.rank, None))
