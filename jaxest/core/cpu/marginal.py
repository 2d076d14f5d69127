"""The kernel behind `core.marginal`: a problem's few rows per lane."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.core import algebra
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import INPUT, OUTPUT, Field, Job, Kernel, fields
from jaxest.core.cpu.launch import launch
from jaxest.core.cpu.memory import record_at
from jaxest.core.cpu.planning import Layout, Operand, across_problems, plan
from jaxest.core.cpu.worker import advance, join, load_inputs, store_outputs
from jaxest.core.entries import Part, conj, full
from jaxest.core.route import cores

WIDEST = 64  # columns. Past that, the library's products are faster.
FIELDS = {**fields(Field.NUMBERS, "prior columns J S row gram"), "logdet": Field.REALS}


def marginal(shared: Any) -> None:
    job = record_at(shared, join(shared))
    while advance(job):
        load_inputs(job)
        _marginal(job)
        store_outputs(job, -1)


@subroutine
def _marginal(job: Any) -> None:
    """`columns` is the transpose of J, so S is formed as its conjugate."""
    P, columns, S, row, gram = job.prior, job.columns, job.S, job.row, job.gram
    (width, rows), q, zero = columns.shape, P.shape[0], full(P[0, 0], 0.0)
    for i in range(rows):
        for b in range(q):
            total = zero
            for a in range(q):
                total = total + columns[a, i] * P[a, b]
            row[b] = conj(total)
        for j in range(i, rows):
            total = zero + 1.0 if i == j else zero
            for b in range(q):
                total = total + row[b] * columns[b, j]
            S[i, j] = total
    algebra.cholesky(S)
    job.logdet[0] = algebra.log_determinant(S, rows)
    algebra.divide(columns, S, False)
    for a in range(width):
        for b in range(a, width):
            total = zero
            for i in range(rows):
                total = total + conj(columns[a, i]) * columns[b, i]
            gram[a, b], gram[b, a] = total, conj(total)


KERNEL = Kernel(5, marginal, FIELDS)


def run(arrays: Sequence[Any]) -> list[Any]:
    return launch(_job(*map(Layout.of, arrays), cores()), arrays)


@functools.lru_cache(16)
def _job(prior: Layout, J: Layout, cores: int) -> Job:
    (rows, width), q, dtype = J.shape[-2:], prior.shape[-1], J.dtype
    batch = np.broadcast_shapes(prior.shape[:-2], J.shape[:-2])
    operands = {
        "prior": Operand(prior, INPUT),
        "J": Operand(J, INPUT),
        "gram": Operand(Layout.dense((*batch, width, width), dtype), OUTPUT),
        "logdet": Operand(Layout.dense(batch, np.finfo(dtype).dtype), OUTPUT),
    }
    values = {
        "prior": (q, q),
        "columns": (width, rows),
        "J": Part("columns", 0, 0, (rows, width), (0, 1), (1, 0)),
        "S": (rows, rows),
        "row": (1, q),
        "gram": (width, width),
        "logdet": (1, 1),
    }
    grid = across_problems(operands, batch, 300 + 3 * rows * width * (width + 10), dtype)
    return plan(KERNEL, dtype, values, operands, len(batch), grid, cores)
