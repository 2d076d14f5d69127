"""The main kernel: rows in, and their triangles or their solutions out."""

from typing import Any

from jaxest.core import steps
from jaxest.core.algebra import set_diagonal
from jaxest.core.cpu import projection, rows
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import FLOAT64, Field, Kernel, fields
from jaxest.core.cpu.lanes import lane_bits
from jaxest.core.cpu.memory import address_of, lane_count, record_at, words_at
from jaxest.core.cpu.target import VECTOR_BYTES
from jaxest.core.cpu.transfer import load_number
from jaxest.core.cpu.worker import advance, join, load_inputs, seek, store_outputs

FIELDS = {
    **fields(Field.INTEGER, "has_prior has_mean diagonal solves wants_factor wants_logdet"),
    # A problem whose rank is in doubt takes these with it, and the tallies of its rows.
    **fields(Field.NUMBERS, "T c columns R constant projection root root_diagonal mean centre"),
    **fields(Field.REALS, "flat sizes spread design_status"),
    **rows.FIELDS,
    # For `rows.reduce`, and for `projection.reduce`.
    "stack": Field.NUMBERS,
    "scales": Field.REALS,
    **fields(Field.INTEGER, "needs_residual design_items design"),
    **fields(Field.BLOCK, "Q Y"),
    **fields(Field.NUMBERS, "series sums"),
    "roots": Field.REAL_BLOCK,
    # Working space of the solution.
    **fields(Field.NUMBERS, "P Pc inverse N z row work"),
    **fields(Field.REALS, "basis_sizes null inflation misfit_norm origins"),
    # The results that are not among the above.
    **fields(Field.NUMBERS, "coef shift factor"),
    **fields(Field.REALS, "rss residual_norm misfit rounding status logdet cond rank"),
}


def fit(shared: Any) -> None:
    """A few problems in doubt wait in a second job until they fill a vector, for the SVD."""
    job = record_at(shared, join(shared))
    queue, L, waiting = record_at(job, address_of(job) + job.private_bytes), lane_count(job), 0
    set_diagonal(job.root, 0.0)  # a diagonal root is loaded as only that
    origins = words_at(address_of(job) + job.views.origins.offset)
    while True:
        doubtful, more = 0, advance(job)
        if more:
            load_inputs(job)
            if job.design_items:
                projection.reduce(job)
            else:
                rows.reduce(job)
            if job.solves:
                doubtful = lane_bits(steps.solve(job)) & (1 << min(L, job.lanes)) - 1
                if doubtful and (job.design_items or 2 * count_bits(doubtful) > min(L, job.lanes)):
                    steps.reveal_rank(job)
                    doubtful = 0
                steps.finish(job)
            store_outputs(job, -1)
        for lane in range(L if doubtful or not more else 0):
            if doubtful >> lane & 1:
                copy_lane(job, lane, queue, waiting)
                origins[waiting] = job.item * L + lane
                waiting += 1
            if waiting == L or (waiting and not more):
                for spare in range(waiting, L):
                    copy_lane(queue, 0, queue, spare)
                steps.reveal_rank(queue)
                steps.finish(queue)
                for i in range(waiting):
                    seek(queue, origins[i] // L)
                    store_outputs(queue, i * L + origins[i] % L)
                waiting = 0
        if not more:
            break


@subroutine
def count_bits(bits: int) -> int:
    count = 0
    while bits:
        bits, count = bits & bits - 1, count + 1
    return count


@subroutine
def copy_lane(source: Any, lane: int, target: Any, place: int) -> None:
    size = VECTOR_BYTES // lane_count(source)
    for offset in range(source.views.T.offset, source.views.X.offset, VECTOR_BYTES):
        origin = address_of(source) + offset + lane * size
        load_number(source, FLOAT64, origin, address_of(target) + offset + place * size)


KERNEL = Kernel(1, fit, FIELDS, copies=2)
