"""The kernel behind the transpose of `core.row_products`: [dX dy] = W conj([XU r]) Z."""

import functools
import math
from typing import Any

import numpy as np

from jaxest.core.algebra import set_diagonal
from jaxest.core.cpu import drivers, rows
from jaxest.core.cpu.job import ABSENT, INPUT, STREAMED, STREAMED_OUTPUT, Field, Job, Kernel, fields
from jaxest.core.cpu.launch import launch
from jaxest.core.cpu.memory import block_height, record_at, set_column
from jaxest.core.cpu.planning import Layout, Operand, across_problems, plan
from jaxest.core.cpu.target import block_rows
from jaxest.core.cpu.transfer import store
from jaxest.core.cpu.worker import advance, join, load_inputs
from jaxest.core.entries import Part, conj, less, times_or_zero
from jaxest.core.fields import ROWS, inputs
from jaxest.core.route import cores
from jaxest.core.types import Rows

WIDEST = 64  # columns. Past that, XLA's matrix products are as fast.
FIELDS = {
    **rows.FIELDS,
    **fields(Field.NUMBERS, "coef Z X_dX r_dX X_dy r_dy dX"),
    **fields(Field.REALS, "scale live units"),
    "dy": Field.BLOCK,
}


def gradients(shared: Any) -> None:
    job = record_at(shared, join(shared))
    A, Z, W, views, p = job.A, job.Z, job.weights, job.views, job.X.shape[1]
    set_diagonal(Z, 0.0)  # for the cotangents that are not given
    while advance(job):
        load_inputs(job)
        for start in range(0, job.n, block_height(job)):
            rows.load_block(job, start)
            r = A[p]
            for j in range(p):
                r = less(r, job.coef[j], A[j])
                A[j] = A[j] * job.units[j]
            A[p] = r * job.scale[0]
            if job.weighted:
                W[0] = times_or_zero(job.live[0], W[0])
            else:
                W[0] = job.live[0]
            for j in range(0 if views.dX.element != ABSENT else p, p + 1):
                total = conj(A[0]) * Z[0, j]
                for k in range(1, p + 1):
                    total = less(total, -Z[k, j], conj(A[k]))
                if j < p:
                    set_column(job.X, j, times_or_zero(W[0], total))
                else:
                    job.dy[0] = times_or_zero(W[0], total)
            count = min(block_height(job), job.n - start)
            if views.dX.element != ABSENT:
                store(job, views.dX, start, count, -1)
            if views.dy.element != ABSENT:
                store(job, views.dy, start, count, -1)


KERNEL = Kernel(3, gradients, FIELDS)


def suit(given: Rows) -> bool:
    """Few problems would leave the lanes empty."""
    return given.X.shape[-1] <= WIDEST and math.prod(given.y.shape[:-1]) >= 8


def run(at: Any, cotangents: Any, wanted: tuple[str, ...]) -> dict[str, Any]:
    others = at._asdict() | cotangents._asdict()
    del others["rows"]
    arrays = inputs(at.rows._replace(status=None, constant=None), None) | others
    sources = drivers.sources_of(at.rows, arrays)
    layouts = tuple((name, source.layout) for name, source in sources.items())
    job = _job(layouts, at.rows.dtype, at.rows.reading.omit_nan, wanted, cores())
    return dict(
        zip(wanted, launch(job, [source.array for source in sources.values()]), strict=True)
    )


@functools.lru_cache(64)
def _job(
    given: tuple[tuple[str, Layout], ...],
    dtype: np.dtype,
    omit_nan: bool,
    wanted: tuple[str, ...],
    cores: int,
) -> Job:
    layouts, height = dict(given), block_rows(dtype)
    *own, n, p = layouts["X"].shape
    batch = np.broadcast_shapes(*(layout.shape[: len(own)] for layout in layouts.values()))
    operands = {name: Operand(a, STREAMED if name in ROWS else INPUT) for name, a in given}
    for name in wanted:
        shape = (*batch, n, p) if name == "dX" else (*batch, n)
        operands[name] = Operand(Layout.dense(shape, dtype), STREAMED_OUTPUT)
    values = rows.field_values(layouts, wanted, dtype, omit_nan, False, 1) | {
        "coef": (1, p),
        "scale": (1, 1),
        "live": (1, 1),
        "units": (1, p),
        "Z": (p + 1, p + 1),
        "X_dX": Part("Z", 0, 0, (p, p)),
        "r_dX": Part("Z", p, 0, (1, p)),
        "X_dy": Part("Z", 0, p, (1, p), column_step=(1, 0)),
        "r_dy": Part("Z", p, p, (1, 1)),
        "dX": Part("X", 0, 0, (height, p)),
        "dy": (1, height),
    }
    grid = across_problems(operands, batch, n * (p + 1) * (p + 20) / 2, dtype)
    return plan(KERNEL, dtype, values, operands, len(batch), grid, cores)
