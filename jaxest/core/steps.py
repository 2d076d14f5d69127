"""What every kernel does with a problem: weigh its rows, solve its triangle, and set its status.

Like `algebra`, this is one source, which Numba compiles for the CPU and JAX traces for a GPU. Each
step works on a job, which has the settings and matrices that `core.fields` lists.
"""

from typing import Any

from jaxest.core import algebra, rank
from jaxest.core.entries import (
    Condition,
    Matrix,
    any_of,
    column,
    epsilon,
    full,
    is_nan,
    larger,
    log,
    magnitude,
    peak,
    real,
    sqrt,
    times_or_zero,
    total,
    where,
)
from jaxest.status import Status

DEFICIENT, NO_DATA = float(Status.RANK_DEFICIENT), float(Status.NO_DATA)
NONFINITE, INVALID = float(Status.NONFINITE), float(Status.INVALID_COVARIANCE)
NAN, INF = float("nan"), float("inf")


def weigh(job: Any, rows: int) -> None:
    """Fill the block A with √w [X 1 y], and add its rows to the tallies. Leaves √w in `weights`."""
    X, A, W, peaks = job.X, job.A, job.weights, job.peaks
    p, width, w = X.shape[1], A.shape[0], W[0]
    if job.omit_nan:
        w = where(is_nan(w) | is_nan(A[width - 1]), 0.0, w)
        for j in range(p):
            if any_of(is_nan(total(column(X, j)))):
                w = where(is_nan(column(X, j)), 0.0, w)
    job.nobs[0] = job.nobs[0] + total(where(w != 0.0, 1.0, 0.0))
    if job.has_weights:
        negative = total(where(w < 0.0, 1.0, 0.0)) > 0.0
        job.row_status[0] = where(negative, INVALID, job.row_status[0])
        w = sqrt(w)
    W[0] = w
    if job.has_weights and job.wants_logs:
        logs = full(job.nobs[0], 0.0)
        for i in range(rows):
            logs = logs + log(where(W[0, i] > 0.0, W[0, i], 1.0))
        algebra.add_exactly(job.log_sums, 0, logs + logs)

    # An excluded row may hold anything.
    for j in range(p):
        A[j] = a = times_or_zero(W[0], column(X, j))
        peaks[j] = larger(peaks[j], peak(a))
    for j in range(p, width):
        A[j] = a = times_or_zero(W[0], A[j])
        peaks[j] = larger(peaks[j], peak(a))


def leaves_range(peaks: Matrix) -> Condition:
    """Whether a column's squares could overflow or underflow, given its largest magnitude."""
    least = algebra.negligible(peaks[0])
    low, high, outside = least / epsilon(peaks[0]), 1 / least, peaks[0] < 0.0
    for j in range(peaks.shape[1]):
        size = peaks[j]
        outside = outside | (size > 0.0) & (size < low) | (size > high) & (size < INF)
    return outside


def is_short(job: Any) -> Condition:
    """With fewer rows than columns, reflections leave rounding where the triangle has zeros.

    Beside a weak prior, that would pass for data.
    """
    return (job.nobs[0] > 0.0) & (job.nobs[0] < job.T.shape[0] - 1)


def solve(job: Any) -> Condition:
    """Solve as if at full rank. Returns whether that rank is in doubt."""
    T, c, sizes, flat = job.T, job.c, job.sizes, job.flat
    count, p = job.shift.shape
    if job.has_constant:
        algebra.remove_constant(T, job.spread, job.centre, job.work)
    probe, any_flat = full(job.nobs[0], 0.0), job.nobs[0] == job.nobs[0]
    for j in range(p):
        sizes[j] = algebra.length(T, j, j + 1)
        probe = probe + sizes[j] * 0.0
    if job.has_prior:
        largest = flat[0]
        for j in range(1, p):
            largest = larger(largest, flat[j])
        any_flat = largest > 0.0
        if job.has_mean:
            for t in range(count):
                algebra.subtract_fit(T, job.mean, t, c, c, t)
        posterior(job, job.diagonal != 0)
    else:
        algebra.invert(T, job.factor)
        algebra.substitute(T, c, job.shift)
        job.inflation[0] = algebra.inflation(job.factor, sizes)
        for t in range(count):
            job.residual_norm[t, 0] = job.misfit_norm[t, 0] = real(c[p, t])

    status = where(probe != 0.0, NONFINITE, where(any_flat & (job.nobs[0] == 0.0), NO_DATA, 0.0))
    job.design_status[0] = status = larger(status, job.row_status[0])
    job.rank[0] = p
    full_rank = rank.is_clearly_full(job.inflation[0], p, epsilon(status))
    return any_flat & (status == 0.0) & ~full_rank


def posterior(job: Any, diagonal: bool) -> None:
    """The factor, the shift from the prior's mean, and the residual norms under a prior."""
    T, c, P, root, z, work = job.T, job.c, job.P, job.root, job.z, job.work
    sizes, (count, p) = job.basis_sizes, z.shape
    algebra.add_prior(T, c, root, job.flat, diagonal, P, job.row)
    algebra.substitute(P, job.Pc, z)
    algebra.invert(P, job.inverse)
    algebra.from_basis(root, diagonal, z, job.shift, True)
    if job.wants_factor:
        algebra.from_basis(root, diagonal, job.inverse, job.factor, False)
    if job.wants_logdet:
        job.logdet[0] = algebra.log_determinant(P, p)
    algebra.basis_sizes(job.sizes, root, sizes, work)
    for j in range(p):
        sizes[j] = algebra.hypot(sizes[j], 1.0 - job.flat[j])
    job.inflation[0] = algebra.inflation(job.inverse, sizes)
    for t in range(count):
        algebra.subtract_fit(T, job.shift, t, c, work, 0)
        work[p, 0] = c[p, t]
        job.residual_norm[t, 0] = algebra.length(work, 0, p + 1)
        job.misfit_norm[t, 0] = misfit = real(P[p, p + t])
        # Where the data are far stronger than the prior, those residuals are only the rounding of
        # c. The misfit less the prior's share in it then errs less.
        lost = algebra.length(c, t, p) * epsilon(misfit) ** 0.5 > misfit
        if any_of(lost):
            for j in range(p):
                work[j, 0] = z[t, j] * (1.0 - job.flat[j])
            share = where(misfit > 0.0, algebra.length(work, 0, p) / misfit, 0.0)
            rest = misfit * sqrt(where(share < 1 - 4 * epsilon(share), 1.0 - share * share, 0.0))
            job.residual_norm[t, 0] = where(lost, rest, job.residual_norm[t, 0])


def reveal_rank(job: Any) -> None:
    """Solve again, orthogonally to the flat directions that the data leave open."""
    root, flat, null, N, F = job.root, job.flat, job.null, job.N, job.factor
    count, p = job.shift.shape
    if not job.has_prior:
        algebra.set_diagonal(root, 1.0)
        for j in range(p):
            flat[j] = 1.0
    algebra.basis_sizes(job.sizes, root, job.basis_sizes, job.work)
    rank.find_null_space(job.T, root, flat, job.basis_sizes, null, N, job.inverse)
    algebra.from_basis(root, False, job.inverse, N, False)

    # The null directions leave the basis, and a unit prior on their coordinates keeps those at 0.
    missing = full(null[0], 0.0)
    for j in range(p):
        missing = missing + null[j]
    for j in range(p):
        flat[j] = flat[j] - null[j]
        for i in range(p):
            root[i, j] = where(null[j] > 0.0, 0.0, where(missing > 0.0, N[i, j], root[i, j]))
            N[i, j] = where(null[j] > 0.0, N[i, j], 0.0)
    posterior(job, False)
    rank.orthonormalise(N)
    for t in range(count):
        rank.project_out(N, p, job.shift, t, True)
    if job.wants_factor:
        for j in range(p):
            rank.project_out(N, p, F, j, False)
            for i in range(p):
                F[i, j] = F[i, j] + N[i, j]
        rank.null_columns_last(F, null)
    job.rank[0] = p - missing
    job.inflation[0] = where(missing > 0.0, INF, job.inflation[0])
    job.design_status[0] = larger(job.design_status[0], where(missing > 0.0, DEFICIENT, 0.0))


def finish(job: Any) -> None:
    """The remaining members and each problem's status, with NaN in the results of failures."""
    coef, shift, sizes, design_status = job.coef, job.shift, job.sizes, job.design_status[0]
    (count, p), has_mean = shift.shape, job.has_mean
    for t in range(count):
        residual = size = job.residual_norm[t, 0]
        for j in range(p):
            coef[t, j] = shift[t, j] + job.mean[t, j] if has_mean else shift[t, j]
            size = size + sizes[j] * magnitude(coef[t, j])
        nonfinite = (size * 0.0 != 0.0) & (design_status != NO_DATA)
        nonfinite = nonfinite | (job.misfit_norm[t, 0] * 0.0 != 0.0) & (design_status != NO_DATA)
        job.status[t, 0] = status = larger(design_status, where(nonfinite, NONFINITE, 0.0))
        poison = where(status > DEFICIENT, NAN, 0.0)
        if any_of(status > DEFICIENT):
            for j in range(p):
                coef[t, j], shift[t, j] = coef[t, j] + poison, shift[t, j] + poison
        residual, misfit = residual + poison, job.misfit_norm[t, 0] + poison
        job.residual_norm[t, 0], job.rss[t, 0] = residual, residual * residual
        job.misfit[t, 0], job.rounding[t, 0] = misfit * misfit, size * epsilon(size) + poison

    failed, excess = design_status > DEFICIENT, job.inflation[0] - (p - 1)
    job.cond[0] = where(failed, NAN, sqrt(where(excess < 1.0, 1.0, excess)))
    if any_of(failed):
        job.rank[0], job.logdet[0] = (
            where(failed, 0.0, job.rank[0]),
            where(failed, NAN, job.logdet[0]),
        )
        for i in range(p):
            for j in range(p):
                job.factor[i, j] = where(failed, NAN, job.factor[i, j])
