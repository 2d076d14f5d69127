"""Error covariances that hold when the noise is not as assumed: C SᴴS C, for rows S of scores."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxest.core.arrays import (
    abs2,
    conj,
    constant,
    finite,
    hermitian,
    joined,
    namespace,
    or_nan,
    total,
)
from jaxest.core.batches import if_any
from jaxest.core.compress import compress
from jaxest.core.owners import Owners
from jaxest.core.product import matmul, matvec
from jaxest.core.sums import length
from jaxest.core.types import Rows, Triangle, used, weighted
from jaxest.inference.estimate import Estimate
from jaxest.inference.members import by_group
from jaxest.inference.uncertainty import Factored
from jaxest.robust import HAC
from jaxest.status import has_estimate

Reduce = Callable[[Rows], Triangle]
FEW_CLUSTERS = 64  # which a product with their indicators sums faster than a scatter


def with_robust_errors(
    fit: Estimate, rows: Rows, kind: str, codes: Array | None = None, reduce: Reduce = compress
) -> Estimate:
    """HC0 to HC3. In a long table, `codes` gives each row's problem."""
    xp, (X, y, w) = namespace(fit.coef), _clean(fit, rows)

    def at_rows(fit: Estimate, X: Array, y: Array) -> tuple[Array, Any]:
        if kind in ("HC0", "HC1"):
            return _residuals(fit, X, y), None
        Q, eps = matmul(X, fit.uncertainty.root(None)), np.finfo(fit.rss.dtype).eps
        rounding = xp.fmin(16 * eps * constant(fit.cond), eps**0.5)[..., None]
        leverage = xp.einsum("...j,...j", conj(Q), Q).real
        return _residuals(fit, X, y), (leverage, xp.broadcast_to(rounding, leverage.shape))

    if codes is None:
        residuals, own = at_rows(fit, X, y)
    else:
        table, index = joined([X, y[..., None]], -1), codes.clip(max=fit.status.shape[-1] - 1)
        residuals, own = by_group(
            fit, table, index, lambda f, A: at_rows(f, A[..., :-1], A[..., -1])
        )
    squares = abs2(weighted(w, used(w, residuals)))
    if own is not None:
        slack = 1 - weighted(w, used(w, own[0]))
        alone = slack < own[1]
        squares = xp.where(alone, 0, squares / xp.where(alone, 1, slack) ** (1 + (kind == "HC3")))
        fit = fit._replace(
            unjudged=_unjudged(fit, X, weighted(w, alone.astype(slack.dtype)), reduce)
        )
    nobs = fit.nobs.astype(fit.rss.dtype)
    return _with_scores(
        fit, X, squares, nobs / xp.maximum(fit.dof, 1) if kind == "HC1" else 1, reduce
    )


def with_serial_errors(fit: Estimate, rows: Rows, kind: HAC) -> Estimate:
    """Bartlett's weights are those that the squares of moving sums give to each lag."""
    xp, scores, width = namespace(fit.coef), _scores(fit, rows), int(kind.lags) + 1
    sums = xp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(kind.lags, kind.lags)])
    count, terms = scores.shape[-1] + kind.lags, []
    for size in (1 << bit for bit in range(width.bit_length())):  # sums of that many rows
        sums = sums[..., : -size // 2] + sums[..., size // 2 :] if size > 1 else sums
        terms += [sums[..., width % size :][..., :count]] if width & size else []
    return _with_scores(fit, total(terms).mT, None, 1 / width, compress)


def with_clustered_errors(fit: Estimate, rows: Rows, codes: Array, count: int) -> Estimate:
    xp, real, w = namespace(fit.coef, codes), fit.rss.dtype, rows.weight()
    in_use = xp.ones(codes.shape, real) if w is None else (w != 0).astype(real)
    clusters = (_by_cluster(in_use[..., None, :], codes, count) > 0).sum((-2, -1)).astype(real)
    dof = clusters - 1
    correction = (
        clusters / xp.maximum(dof, 1) * (fit.nobs.astype(real) - 1) / xp.maximum(fit.dof, 1)
    )
    sums = _by_cluster(_scores(fit, rows), codes, count).mT
    fit = _with_scores(fit, sums, None, xp.where(dof > 0, correction, 1), compress)
    own: Any = fit.sandwich
    return fit._replace(
        sandwich=Factored(or_nan(own.factor, dof > 0), own.rank, None), test_dof=dof
    )


def _by_cluster(a: Array, codes: Array, count: int) -> Array:
    """Sums over the last axis. The codes may differ along the last batch axis, as in groups."""
    xp, (p, n) = namespace(a, codes), a.shape[-2:]
    if count <= FEW_CLUSTERS:
        return matmul(a, (codes[..., None] == xp.arange(count)).astype(a.dtype))
    sets = codes.size // n
    lead = a.shape[: -2 - (sets > 1)]
    own = xp.broadcast_to(a, (*lead, *[sets] * (sets > 1), p, n)).reshape(
        math.prod(lead), sets, p, n
    )
    places = (codes.reshape(sets, n) + count * xp.arange(sets)[:, None]).ravel()
    sums = Owners(places, sets * count).sums(own.transpose(1, 3, 0, 2).reshape(sets * n, -1))
    sums = sums.reshape(sets, count, -1, p).transpose(2, 0, 3, 1)
    return sums.reshape(*lead, *[sets] * (sets > 1), p, count)


def _clean(fit: Estimate, rows: Rows) -> tuple[Array, Array, Any]:
    """X, y and the weights, with zeros for faults and for what excluded rows hold."""
    xp, w = namespace(fit.coef), rows.weight()
    if xp is np and w is None and has_estimate(fit.status).all():
        return rows.X, rows.y, None
    return finite(rows.X), finite(rows.y), None if w is None else xp.where(w > 0, finite(w), 0)


def _size(fit: Estimate) -> Array:
    """Residuals relative to their norm keep their squares in range."""
    size = finite(constant(fit.residual_norm))
    return namespace(size).where(size > 0, size, 1)  # type: ignore[no-any-return]


def _residuals(fit: Estimate, X: Array, y: Array) -> Array:
    return (y - matvec(X, finite(fit.coef))) * (1 / _size(fit))[..., None]


def _scores(fit: Estimate, rows: Rows) -> Array:
    """With the rows last, where NumPy's loops over them are long."""
    X, y, w = _clean(fit, rows)
    pulls = conj(weighted(w, used(w, _residuals(fit, X, y))))[..., None, :]
    in_order: Any = functools.partial(np.multiply, order="C")
    return in_order(pulls, X.mT) if namespace(pulls, X) is np else pulls * X.mT


def _root(fit: Estimate, S: Array, weights: Any, reduce: Reduce) -> Array:
    """Of C SᴴWS C."""
    xp, F = namespace(S), fit.uncertainty.root(None)
    meat = reduce(Rows(S, xp.zeros((1,) * (S.ndim - 2) + S.shape[-2:-1], S.dtype), weights))
    # The last row of the triangle is the response's, which is zero.
    root = matmul(F, hermitian(matmul(meat.R[..., :-1, :], F)))
    return or_nan(root, meat.row_status == 0)


def _with_scores(
    fit: Estimate, S: Array, weights: Any, correction: Any, reduce: Reduce
) -> Estimate:
    root = _root(fit, S, weights, reduce) * (_size(fit) * correction**0.5)[..., None, None]
    whole = namespace(root).full((1,) * fit.status.ndim, root.shape[-1], np.int32)
    return fit._replace(sandwich=Factored(root, whole, None))


def _unjudged(fit: Estimate, X: Array, alone: Array, reduce: Reduce) -> Array:
    """A row that fixes its own fit has no residual to judge its variance by. It moves these."""
    xp, F = namespace(X), fit.uncertainty.root(None)

    def moved(_: Any) -> Array:
        root = finite(constant(_root(fit, X, alone, reduce)))
        root = xp.where(
            abs(root) > np.finfo(F.dtype).eps ** (1 / 3) * length(F)[..., None], root, 0
        )
        return xp.broadcast_to(root, (*fit.status.shape, *F.shape[-2:]))

    def none(_: Any) -> Array:
        return xp.zeros((*fit.status.shape, *F.shape[-2:]), F.dtype)

    return if_any(alone > 0, moved, none, (F, alone))
