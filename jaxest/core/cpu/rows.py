"""From an item's rows to its triangles."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest.core.algebra import absorb, merge, rotate_in, set_diagonal
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.gather import gather, load_positions
from jaxest.core.cpu.job import ABSENT, Field, fields
from jaxest.core.cpu.memory import block_height
from jaxest.core.cpu.planning import Layout
from jaxest.core.cpu.target import block_rows
from jaxest.core.cpu.transfer import load
from jaxest.core.entries import (
    any_of,
    column,
    larger,
    peak,
    unit,
    where,
)
from jaxest.core.fields import of_rows
from jaxest.core.steps import is_short, leaves_range, weigh

# Rounding grows with the number of blocks that one triangle absorbs in sequence. So runs of this
# many rows are absorbed separately, and their triangles are merged in pairs.
RUN = 256

# What `load_block` needs of a job. The tallies come first.
FIELDS = {
    **fields(Field.REALS, "nobs log_sums log_weights given_status row_status"),
    **fields(Field.INTEGER, "n omit_nan weighted has_constant has_weights wants_logs"),
    "X": Field.NUMBERS,  # a block of its rows, as they are loaded
    "A": Field.BLOCK,
    **fields(Field.NUMBERS, "y ones"),
    **fields(Field.REAL_BLOCK, "weights mask index"),
    "positions": Field.REALS,  # the block's row numbers in each lane, as integers
    "peaks": Field.REALS,  # the largest magnitude in each column so far
}


def row_shape(layouts: Mapping[str, Layout]) -> tuple[int, int]:
    """n and p."""
    n, p = layouts["X"].shape[-2:]
    return layouts["index"].shape[-1] if "index" in layouts else n, p


def field_values(
    layouts: Mapping[str, Layout],
    wanted: tuple[str, ...],
    dtype: np.dtype,
    omit_nan: bool,
    has_constant: bool,
    responses: int,
) -> dict[str, Any]:
    (n, p), height = row_shape(layouts), block_rows(dtype)
    return of_rows(p, has_constant, responses, height, omit_nan, {*layouts, *wanted}) | {
        "n": n,
        "weighted": omit_nan or not {"weights", "mask", "index"}.isdisjoint(layouts),
        "mask": (1, height),
        "index": (1, height),
        "positions": (height, 1),
    }


@subroutine
def start_tallies(job: Any) -> None:
    job.nobs[0], job.log_sums[0, 0], job.log_sums[1, 0], job.row_status[0] = 0.0, 0.0, 0.0, 0.0
    if job.views.given_status.element != ABSENT:
        job.row_status[0] = job.given_status[0]


@subroutine
def _fetch(job: Any, view: Any, start: int, rows: int) -> None:
    if job.views.index.element == ABSENT:
        load(job, view, start, rows)
    else:
        gather(job, view, rows)


@subroutine
def load_block(job: Any, start: int) -> None:
    """Fill the block A with √w [X 1 y] from that row on, and add the rows to the tallies."""
    views, X, A, peaks = job.views, job.X, job.A, job.peaks
    rows, p, width = min(block_height(job), job.n - start), X.shape[1], A.shape[0]
    if views.index.element != ABSENT:
        load_positions(job, start, rows)
    _fetch(job, views.X, start, rows)
    if views.y.element != ABSENT:
        _fetch(job, views.y, start, rows)
    if views.ones.element != ABSENT:
        _fetch(job, views.ones, start, rows)
    elif job.has_constant:
        A[p] = 1.0

    if job.weighted:
        load_weights(job, start, rows)
        weigh(job, rows)
        return
    job.nobs[0] = job.nobs[0] + rows
    for i in range(rows, block_height(job)):
        for j in range(p):
            X[i, j] = 0.0
        for j in range(p, width):
            A[j, i] = 0.0
    for j in range(p):
        A[j] = a = column(X, j)
        peaks[j] = larger(peaks[j], peak(a))
    for j in range(p, width):
        peaks[j] = larger(peaks[j], peak(A[j]))


@subroutine
def load_weights(job: Any, start: int, rows: int) -> None:
    """With 0 for the rows that the mask or the index excludes."""
    views, W = job.views, job.weights
    if job.has_weights:
        _fetch(job, views.weights, start, rows)
    else:
        W[0] = 1.0
    for i in range(rows, block_height(job)):
        W[0, i] = 0.0
    if views.mask.element != ABSENT:
        _fetch(job, views.mask, start, rows)
        W[0] = where(job.mask[0] != 0.0, W[0], 0.0)
    if views.index.element != ABSENT:
        W[0] = where(job.index[0] < 0.0, 0.0, W[0])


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
                load_block(job, start)
                for j in range(width if scaled else 0):
                    A[j] = A[j] * scales[j]
                absorb(T, A, 0, True)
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
        if scaled or not any_of(leaves_range(peaks)):
            break
        for j in range(width):
            scales[j] = unit(peaks[j])
        scaled = True
    if scaled:
        for i in range(rows):
            for j in range(width):
                T[i, j] = T[i, j] / scales[j]
    if job.has_prior and any_of(is_short(job)):
        redo_short(job)


@subroutine
def redo_short(job: Any) -> None:
    """By rotations, which leave no rounding where the triangle has zeros."""
    T, other, A, row = job.T, job.P, job.A, job.row
    (rows, width), nobs, logs = T.shape, job.nobs[0], job.log_sums[0]
    short = nobs < rows - 1
    set_diagonal(other, 0.0)
    for start in range(0, job.n, block_height(job)):
        load_block(job, start)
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
