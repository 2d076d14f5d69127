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

FIELDS = {**fields(Field.NUMBERS, "L columns Z J U row whitened gram"), "logdet": Field.REALS}


def suit(q: int, width: int) -> bool:
    """Past these, the library's products are faster, or the lanes leave the cache."""
    return q <= 64 and q * width <= 1 << 14


def marginal(shared: Any) -> None:
    job = record_at(shared, join(shared))
    while advance(job):
        load_inputs(job)
        _marginal(job)
        store_outputs(job, -1)


@subroutine
def _marginal(job: Any) -> None:
    """`columns` is the transpose of [Z J], so U is the triangle of the conjugate of S."""
    L, columns, U, row, gram = job.L, job.columns, job.U, job.row, job.gram
    (width, q), zero = columns.shape, full(L[0, 0], 0.0)
    algebra.set_diagonal(U, 1.0)
    for b in range(q):
        for i in range(q):
            total = zero
            for a in range(q):
                total = total + columns[a, i] * L[a, b]
            row[i] = total
        algebra.rotate_in(U, row, 0)
    job.logdet[0] = algebra.log_determinant(U, q)
    algebra.divide(columns, U)
    for a in range(q):
        for b in range(width):
            total = zero
            for i in range(q):
                total = total + conj(columns[a, i]) * columns[b, i]
            gram[a, b] = total


KERNEL = Kernel(5, marginal, FIELDS)


def run(arrays: Sequence[Any]) -> list[Any]:
    return launch(_job(*map(Layout.of, arrays), cores()), arrays)


@functools.lru_cache(16)
def _job(L: Layout, Z: Layout, J: Layout, cores: int) -> Job:
    (q, width), dtype = J.shape[-2:], J.dtype
    batch = np.broadcast_shapes(L.shape[:-2], Z.shape[:-2], J.shape[:-2])
    operands = {
        "L": Operand(L, INPUT),
        "Z": Operand(Z, INPUT),
        "J": Operand(J, INPUT),
        "whitened": Operand(Layout.dense((*batch, q, width), dtype), OUTPUT),
        "gram": Operand(Layout.dense((*batch, q, q + width), dtype), OUTPUT),
        "logdet": Operand(Layout.dense(batch, np.finfo(dtype).dtype), OUTPUT),
    }
    transposed = (0, 1), (1, 0)
    values = {
        "L": (q, q),
        "columns": (q + width, q),
        "Z": Part("columns", 0, 0, (q, q), *transposed),
        **dict.fromkeys(["J", "whitened"], Part("columns", q, 0, (q, width), *transposed)),
        "U": (q + 1, q),
        "row": (1, q),
        "gram": (q, q + width),
        "logdet": (1, 1),
    }
    grid = across_problems(operands, batch, 300 + 3 * q * (q + width) * (q + 10), dtype)
    return plan(KERNEL, dtype, values, operands, len(batch), grid, cores)
