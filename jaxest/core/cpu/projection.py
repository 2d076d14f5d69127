"""One design with many responses: factor it once as QR, and read each response once for Qᴴy.

The responses lie across the lanes. The design is one for all, so its rows lie across the lanes.
"""

from typing import Any

from jaxest.core.algebra import add_exactly, negligible, set_diagonal
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.lanes import largest_lane, sum_of_lanes
from jaxest.core.cpu.memory import block_height, lane_count, packed_rows, set_packed_rows
from jaxest.core.cpu.rows import RUN, load_block, start_tallies
from jaxest.core.cpu.transfer import load
from jaxest.core.entries import (
    Block,
    Matrix,
    abs2,
    any_of,
    dot,
    full,
    larger,
    less,
    peak,
    real,
    sqrt,
    squares,
    times_or_zero,
    unit,
    where,
)


@subroutine
def _overlaps(Q: Block, blocks: int, first: int, j: int, sums: Matrix, across_lanes: bool) -> None:
    """Of column j with the columns from the first to itself."""
    for i in range(first, j + 1):
        sums[0, i], sums[1, i] = 0.0, 0.0
        for b in range(j * blocks, j * blocks + blocks):
            add_exactly(sums, i, dot(Q[b + (i - j) * blocks], Q[b]))
        if across_lanes:
            sums[0, i] = sum_of_lanes(sums[0, i])


@subroutine
def orthogonalise(Q: Block, R: Matrix, sums: Matrix, across_lanes: bool) -> None:
    """Q becomes the Q of its own QR, by iterated Gram–Schmidt. Each column is a run of Q's blocks.

    Where only rounding is left of a column, Q has zeros. With `across_lanes`, there is one matrix
    whose rows fill all the lanes.
    """
    p = R.shape[1]
    blocks = Q.shape[0] // p
    set_diagonal(R, 0.0)
    for j in range(p):
        own, size = range(j * blocks, j * blocks + blocks), full(real(R[0, 0]), 0.0)
        for b in own:
            size = larger(size, peak(Q[b]))
        scale = unit(largest_lane(size) if across_lanes else size)
        for b in own:
            Q[b] = Q[b] * scale
        # The earlier columns' loss of orthogonality grows by the share of this one that the last
        # round removed. Where rounding is much of what is left, two rounds leave that too large.
        unsettled = size < 0.0
        for turn in range(3):
            if turn == 2 and not any_of(unsettled):
                break
            _overlaps(Q, blocks, 0, j, sums, across_lanes)
            for b in own:
                column = Q[b]
                for i in range(j):
                    column = less(column, sums[0, i], Q[b + (i - j) * blocks])
                Q[b] = column
            removed = full(size, 0.0)
            for i in range(j):
                R[i, j], removed = R[i, j] + sums[0, i] / scale, removed + abs2(sums[0, i])
            unsettled = removed > real(sums[0, j]) * 0.01
        _overlaps(Q, blocks, j, j, sums, across_lanes)
        size = sqrt(real(sums[0, j]))
        vanished = unsettled | (size < negligible(size))
        R[j, j], inverse = where(vanished, 0.0, size / scale), where(vanished, 0.0, 1.0 / size)
        for b in own:
            Q[b] = Q[b] * inverse


@subroutine
def factor_design(job: Any) -> None:
    Q, A, height = job.Q, job.A, block_height(job)
    columns = job.columns.shape[1]
    blocks = Q.shape[0] // columns
    start_tallies(job)
    for j in range(columns):
        Q[j * blocks + blocks - 1] = 0.0
    for start in range(0, job.n, height):
        load_block(job, start)
        for j in range(columns):
            set_packed_rows(Q, j * blocks, start, A[j])
        set_packed_rows(job.roots, 0, start, job.weights[0])
    orthogonalise(Q, job.columns, job.sums, True)
    job.Y[job.Y.shape[0] - 1] = 0.0


@subroutine
def reduce(job: Any) -> None:
    """As `rows.reduce`, with the design of the item before if that is the same."""
    design = job.item // job.design_items + 1
    if design != job.design:
        job.design = design
        factor_design(job)
    Q, Y, c, sums, view, n = job.Q, job.Y, job.c, job.sums, job.views.series, job.n
    columns, height, lanes, first = c.shape[0] - 1, block_height(job), job.lanes, view.offset
    blocks, address = Q.shape[0] // columns, view.address
    for t in range(c.shape[1]):
        if t < job.responses:  # the others get a copy of the last
            job.lanes = lanes - t * lane_count(job)
            view.address = address + t * lane_count(job) * view.lane
        size = full(real(c[0, 0]), 0.0)
        for j in range(columns + 1):
            c[j, t], sums[0, j], sums[1, j] = 0.0, 0.0, 0.0
        for start in range(0, n, height):
            view.offset = first + start * view.gap
            load(job, view, start, min(height, n - start))
            y = Y[start // height]
            if job.weighted:
                Y[start // height] = y = times_or_zero(packed_rows(job.roots, 0, start), y)
            size = larger(size, peak(y))
            for j in range(columns):
                c[j, t] = c[j, t] + dot(packed_rows(Q, j * blocks, start), y)
            if n > RUN and ((start + height) % RUN == 0 or start + height >= n):
                for j in range(columns):
                    add_exactly(sums, j, c[j, t])
                    c[j, t] = sums[0, j] if start + height >= n else full(c[j, t], 0.0)
        scale, total = unit(size), size * 0.0
        for run in range(0, n if job.needs_residual else 0, RUN):
            total = size * 0.0
            for start in range(run, min(n, run + RUN), height):
                y = Y[start // height]
                for j in range(columns):
                    y = less(y, c[j, t], packed_rows(Q, j * blocks, start))
                total = total + squares(y * scale)
            if n > RUN:
                add_exactly(sums, columns, total)
                total = real(sums[0, columns])
        c[columns, t] = sqrt(total) / scale
    job.lanes, view.offset, view.address = lanes, first, address
