"""From an item's rows to its triangles: the one place where the CPU weights and checks rows."""

from typing import Any

from jaxest.core.algebra import absorb, merge, negligible, rotate_in, set_diagonal
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import ABSENT
from jaxest.core.cpu.lanes import is_nan, peak, total
from jaxest.core.cpu.memory import block_height, column
from jaxest.core.cpu.transfer import load
from jaxest.core.entries import any_of, epsilon, larger, log, sqrt, unit, where
from jaxest.status import Status

# Rounding grows with the number of blocks that one triangle absorbs in sequence. So runs of this
# many rows are absorbed apart, and their triangles are merged in pairs.
RUN = 256
INVALID = float(Status.INVALID_COVARIANCE)


@subroutine
def start_tallies(job: Any) -> None:
    job.nobs[0], job.log_sums[0], job.log_sums[1], job.row_status[0] = 0.0, 0.0, 0.0, 0.0
    if job.views.given_status.element != ABSENT:
        job.row_status[0] = job.given_status[0]


@subroutine
def load_block(job: Any, start: int, scaled: bool) -> None:
    """Fill the block A with √w [X 1 y] from that row on, and add the rows to the tallies."""
    views, X, A, W = job.views, job.X, job.A, job.weights
    rows, p, width = min(block_height(job), job.n - start), X.shape[1], A.shape[0]
    load(job, views.X, start, rows)
    if views.y.element != ABSENT:
        load(job, views.y, start, rows)
    if views.constant.element != ABSENT:
        load(job, views.constant, start, rows)
    elif job.has_constant:
        A[p] = 1.0

    has_weights, has_mask = views.weights.element != ABSENT, views.mask.element != ABSENT
    weighted = job.weighted != 0 or rows < block_height(job)
    if weighted:
        if has_weights:
            load(job, views.weights, start, rows)
        else:
            W[0] = 1.0
        for i in range(rows, block_height(job)):
            W[0, i] = 0.0
        if has_mask:
            load(job, views.mask, start, rows)
            W[0] = where(job.mask[0] != 0.0, W[0], 0.0)
        if job.omit_nan:
            w = where(is_nan(W[0]) | is_nan(A[width - 1]), 0.0, W[0])
            for j in range(p):
                w = where(is_nan(column(X, j)), 0.0, w)
            W[0] = w
        job.nobs[0] = job.nobs[0] + total(where(W[0] != 0.0, 1.0, 0.0))
        if has_weights:
            tally_weights(job, rows)
            W[0] = sqrt(W[0])
    else:
        job.nobs[0] = job.nobs[0] + rows

    peaks, scales = job.peaks, job.scales
    for j in range(width):
        a = column(X, j) if j < p else A[j]
        if weighted:  # an excluded row may hold anything
            a = where(W[0] != 0.0, a * W[0], 0.0)
        peaks[j] = larger(peaks[j], peak(a))
        A[j] = a
    if scaled:
        for j in range(width):
            A[j] = A[j] * scales[j]


@subroutine
def tally_weights(job: Any, rows: int) -> None:
    W, logs = job.weights, job.log_sums
    negative = total(where(W[0] < 0.0, 1.0, 0.0)) > 0.0
    job.row_status[0] = where(negative, INVALID, job.row_status[0])
    if job.views.log_weights.element != ABSENT:
        term = logs[1]  # Kahan's summation: this is what rounding has dropped so far
        for i in range(rows):
            term = term + log(where(W[0, i] > 0.0, W[0, i], 1.0))
        new = logs[0] + term
        logs[1] = term - (new - logs[0])
        logs[0] = new


@subroutine
def reduce(job: Any) -> None:
    """The triangles T, with `nobs`, `log_weights` and `row_status`."""
    T, A, stack, peaks, scales = job.T, job.A, job.stack, job.peaks, job.scales
    (rows, width), n, scaled = T.shape, job.n, False
    while True:
        start_tallies(job)
        for j in range(width):
            peaks[j] = 0.0
        for run in range(max(1, (n + RUN - 1) // RUN)):
            set_diagonal(T, 0.0)
            end = min(n, run * RUN + RUN)
            for start in range(run * RUN, end, block_height(job)):
                load_block(job, start, scaled)
                absorb(T, A, 0)
            # The stack counts runs in binary: level l holds 2ˡ of them where bit l is set.
            level = 0
            while run >> level and (end == n or run >> level & 1):
                if run >> level & 1:
                    merge(T, stack, level * rows, A)
                level += 1
            if end < n:
                for i in range(rows):
                    for j in range(width):
                        stack[level * rows + i, j] = T[i, j]

        # Where squares leave the range, go through the rows again with each column scaled.
        low, high = negligible(peaks[0]) / epsilon(peaks[0]), 1 / negligible(peaks[0])
        outside = False
        for j in range(width):
            size = peaks[j]
            outside |= any_of((size > 0.0) & (size < low) | (size > high) & (size * 0.0 == 0.0))
        if scaled or not outside:
            break
        for j in range(width):
            scales[j] = unit(peaks[j])
        scaled = True
    if scaled:
        for i in range(rows):
            for j in range(width):
                T[i, j] = T[i, j] / scales[j]
    if job.has_prior and any_of((job.nobs[0] > 0.0) & (job.nobs[0] < rows - 1)):
        redo_short(job)


@subroutine
def redo_short(job: Any) -> None:
    """With fewer rows than columns, reflections leave rounding where the triangle has zeros.

    Beside a weak prior, that would pass for data. Rotations leave none.
    """
    T, other, A, row = job.T, job.P, job.A, job.row
    (rows, width), nobs, logs = T.shape, job.nobs[0], job.log_sums[0]
    short = nobs < rows - 1
    set_diagonal(other, 0.0)
    for start in range(0, job.n, block_height(job)):
        load_block(job, start, False)
        for i in range(block_height(job)):
            matters = False
            for j in range(width):
                row[j] = A[j, i]
                matters |= any_of(short & (peak(row[j]) != 0.0))
            if matters:
                rotate_in(other, row, 0)
    for i in range(rows):
        for j in range(width):
            T[i, j] = where(short, other[i, j], T[i, j])
    job.nobs[0], job.log_sums[0] = nobs, logs
