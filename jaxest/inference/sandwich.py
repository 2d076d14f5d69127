"""Error covariances that hold when the noise variances are not the ones assumed."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxest.core.arrays import abs2, constant, finite, hermitian, joined, namespace
from jaxest.core.compress import compress
from jaxest.core.product import matmul, matvec
from jaxest.core.types import Rows, Triangle, used, weighted
from jaxest.inference.estimate import Estimate
from jaxest.inference.members import by_group
from jaxest.inference.uncertainty import Factored


def _size(fit: Estimate) -> Array:
    """Residuals relative to their norm keep their squares in range."""
    size = finite(constant(fit.residual_norm))
    return namespace(size).where(size > 0, size, 1)  # type: ignore[no-any-return]


def _projected(fit: Estimate, X: Array, y: Array) -> tuple[Array, Array]:
    """The rows in coordinates where the plain covariance is the identity, and their residuals."""
    residual = (y - matvec(X, finite(fit.coef))) / _size(fit)[..., None]
    return matmul(X, fit.uncertainty.root(None)), residual


def with_robust_errors(
    fit: Estimate,
    rows: Rows,
    kind: str,
    codes: Array | None = None,
    reduce: Callable[[Rows], Triangle] = compress,
) -> Estimate:
    """C (Σ w²|r|² xᴴx) C, from a second pass. In a long table, `codes` gives each row's problem."""
    xp, plain = namespace(fit.coef), fit.uncertainty
    assert isinstance(plain, Factored)
    F, X, y, w = plain.root(None), finite(rows.X), finite(rows.y), rows.weight()
    if codes is None:
        Q, residual = _projected(fit, X, y)
    else:
        table, index = joined([X, y[..., None]], -1), codes.clip(max=fit.status.shape[-1] - 1)
        Q, residual = by_group(
            fit, table, index, lambda fit, A: _projected(fit, A[..., :-1], A[..., -1])
        )
    size = _size(fit)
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
    if kind == "HC1":
        size = size * xp.sqrt(fit.nobs.astype(size.dtype) / xp.maximum(fit.dof, 1))
    # The last row of the triangle is the response's, which is zero.
    root = matmul(F, hermitian(meat.R[..., :-1, :])) * size[..., None, None]
    root = xp.where(
        (meat.row_status == 0)[..., None, None], root + plain.columns(null=True), xp.nan
    )
    return fit._replace(sandwich=Factored(root, plain.rank, None))
