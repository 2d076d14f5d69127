"""The estimate in the n×n form: by Cholesky where that is as accurate, and else by `split`.

S = I + XPXᴴ takes one product with X and no root of P, so it costs a fraction of the square roots.
Where S is well conditioned, one step of refinement restores what forming it has lost.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

from jaxest.core import linalg
from jaxest.core.arrays import (
    abs2,
    all_finite,
    conj,
    constant,
    finite,
    hermitian,
    identity_like,
    inner,
    namespace,
    or_nan,
    real_diagonal,
    tangent_only,
    total,
    trailing,
)
from jaxest.core.batches import if_any
from jaxest.core.compress import whitened
from jaxest.core.primitive import equally_varying
from jaxest.core.product import matmul, matvec
from jaxest.core.roots import whitening
from jaxest.core.sums import length
from jaxest.core.types import Rows, Solution, used, weighted
from jaxest.covariance import Covariance, Isotropic
from jaxest.model.wide.error import Wide, relative_root
from jaxest.model.wide.split import Split
from jaxest.status import Status, flag, has_estimate

# Limits on the norm of S⁻¹, at a unit diagonal of S. That norm times ε is the error of log det S,
# and the share of the estimate's error that refinement leaves.
PER_ROW, LARGEST = 128, 1 << 15
Members = dict[str, Array]


def solve(
    rows: Rows, prior: Covariance, variance: Array | None, mean: Array | None
) -> tuple[Solution, Wide, Array]:
    """Also the number of coefficients without a prior."""
    xp, nobs, X, w = namespace(rows.X), rows.nobs(), rows.X, rows.weight()
    status = xp.zeros(nobs.shape, np.int8) if rows.status is None else rows.status
    if w is not None:
        X, w, faults = whitened(X, rows)
        status = faults.max(-1)
    y = used(w, rows.y.astype(rows.dtype))
    valid, y = xp.isfinite(y).all(-1), weighted(w, finite(y))
    if mean is not None:
        valid, y = valid & xp.isfinite(mean).all(-1), y - matvec(finite(X), finite(mean))

    error = Wide(X, prior, variance)
    factors, holds = _factorised(jax.tree.map(constant, error))
    # Backwards, a branch that is not taken would still write all that it keeps.
    by_roots = _by_roots if xp is np else jax.checkpoint(_by_roots)
    members = if_any(
        ~holds | _may_leave_range(error, y),
        lambda given: by_roots(*given),
        lambda given: _by_cholesky(*given, *factors),
        (error, y),
    )

    coef = members["shift"] if mean is None else finite(mean) + members["shift"]
    faults = flag(~valid, Status.NONFINITE)
    status = xp.maximum(xp.maximum(status, members["status"]), faults)
    status = xp.maximum(status, flag((nobs == 0) & (members["flat"] > 0), Status.NO_DATA))
    size = xp.sqrt(members["rss"]) + matvec(length(X.mT)[..., None, :], abs(coef))[..., 0]
    members |= {
        "coef": or_nan(coef, has_estimate(status)),
        "rounding": constant(size) * np.finfo(size.dtype).eps,
        "status": status,
        "nobs": nobs,
        "log_weights": rows.log_weights().sum(-1),
    }
    return Solution._make(map(members.get, Solution._fields)), error, members["flat"]


def _by_roots(problem: Wide, y: Array) -> Members:
    X, xp = problem.X, namespace(y)
    root, status = relative_root(problem.prior, problem.variance, X)
    members = Split.of(finite(X), root).solve(y)
    valid = all_finite(X, (-2, -1)) & all_finite(members["shift"], -1)
    status = xp.maximum(status, flag(~valid, Status.NONFINITE))
    return members | {
        "status": xp.maximum(members["status"], status),
        "flat": xp.broadcast_to(root.flat.sum(-1, dtype=np.int32), members["rank"].shape),
    }


def _after_prior(problem: Wide, rows: Array) -> tuple[Array, Array]:
    """rows @ P at unit noise, and the prior's status."""
    product, status = problem.prior._after(rows)
    if problem.variance is not None:
        product = product / trailing(problem.variance, rows)
    return product, status


def _marginal(problem: Wide) -> tuple[Array, Array]:
    X = problem.X
    if isinstance(problem.prior, Isotropic):  # which spares a copy of X
        S, status = _after_prior(problem, matmul(X, hermitian(X)))
    else:
        XP, status = _after_prior(problem, X)
        S = matmul(XP, hermitian(X))
    return S + identity_like(S), status


def _factorised(problem: Wide) -> tuple[tuple[Array, ...], Array]:
    """The roots of S's diagonal, F and FFᴴ = S⁻¹, and whether S is well conditioned and valid."""
    S, status = _marginal(problem)
    F, sizes = linalg.upper_inverse(linalg.cholesky(S)), real_diagonal(S) ** 0.5
    inverse = matmul(F, hermitian(F))
    squares = abs2(sizes[..., None] * inverse * sizes[..., None, :]).sum((-2, -1))
    holds = (squares < min(PER_ROW * S.shape[-1], LARGEST) ** 2) & (status == Status.OK.value)
    return (sizes, F, inverse), holds


def _may_leave_range(problem: Wide, y: Array) -> Array:
    """Without roots, products of small or large numbers are formed before the others join."""
    small, size = np.finfo(y.dtype).tiny ** 0.25, abs(y).max(-1)
    found = (size > 0) & (size < small) | (size > 1 / small)
    if problem.variance is not None:
        found = found | (problem.variance < small)
    if isinstance(problem.prior, Isotropic):
        found = found | (problem.prior.var > 1 / small)
    return found


def _by_cholesky(problem: Wide, y: Array, sizes: Array, F: Array, inverse: Array) -> Members:
    xp, X, (n, p), designs = namespace(y), problem.X, problem.X.shape[-2:], F.shape[:-2]
    batch = np.broadcast_shapes(designs, y.shape[:-1])
    # For many responses, it is cheaper to solve for the unit ones and combine those.
    many = math.prod(batch) > 2 * n * math.prod(designs)
    # Responses and their results are held as conjugated rows, which multiply X as it lies.
    given = identity_like(F) if many else xp.broadcast_to(conj(y), (*batch, n))[..., None, :]

    def shifts(residuals: Array) -> Array:
        return _after_prior(problem, matmul(residuals, X))[0]

    def marginal(residuals: Array) -> Array:
        return residuals + hermitian(matmul(X, hermitian(shifts(residuals))))

    def two_steps(product: Callable[[Array], Array], rows: Array, inverse: Array) -> list[Array]:
        first = matmul(rows, inverse)
        return [first, matmul(rows - product(first), inverse)]

    # The second step's shift also corrects the rounding in the first's.
    steps, logdet = two_steps(marginal, given, inverse), -2 * xp.log(real_diagonal(F)).sum(-1)
    results = [total(map(shifts, steps)), total(steps)]
    if xp is not np:  # the derivative solves once more, and needs none of the factorisation
        solved = lax.custom_linear_solve(
            marginal,
            equally_varying([given, F])[0],
            lambda product, rows: total(two_steps(product, rows, inverse)),
            lambda product, rows: total(two_steps(product, rows, inverse.mT)),
        )
        results = [
            constant(a) + tangent_only(b)
            for a, b in zip(results, (shifts(solved), solved), strict=True)
        ]
        logdet = logdet + tangent_only(whitening(_marginal(problem)[0]).logdet)
    shift, residual = (matvec(hermitian(a), y) if many else conj(a[..., 0, :]) for a in results)
    return {
        "shift": shift,
        "rss": abs2(residual).sum(-1),
        "misfit": inner(y, residual),
        "status": xp.zeros(batch, np.int8),
        "logdet": logdet,
        "cond": xp.sqrt(1 + (sizes**2 - 1).clip(0).sum(-1)),
        "rank": xp.full(designs, p, np.int32),
        "flat": xp.zeros(designs, np.int32),
    }
