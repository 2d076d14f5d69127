"""The filter of `core.autoregression` through gaps, for NumPy, which has no fast loop over rows."""

import functools
from typing import Any

import numpy as np

from jaxest.core.algebra import add_exactly, set_diagonal
from jaxest.core.cpu import threads
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import INPUT, OUTPUT, STREAMED, STREAMED_OUTPUT, Field, Job, Kernel, fields
from jaxest.core.cpu.memory import block_height, record_at
from jaxest.core.cpu.planning import Layout, Operand, across_problems, plan
from jaxest.core.cpu.target import block_rows
from jaxest.core.cpu.transfer import load, store
from jaxest.core.cpu.worker import advance, join, load_inputs, store_outputs
from jaxest.core.entries import Part, conj, full, log, real, sqrt, where
from jaxest.core.route import cores

FIELDS = {
    "n": Field.INTEGER,
    **fields(Field.NUMBERS, "columns innovations predictors cov first state"),
    **fields(Field.REALS, "mask variances logs logdet"),
}


def kalman(shared: Any) -> None:
    job = record_at(shared, join(shared))
    while advance(job):
        load_inputs(job)
        set_diagonal(job.cov, 0.0)
        set_diagonal(job.state, 0.0)
        set_diagonal(job.logs, 0.0)
        for start in range(0, job.n, block_height(job)):
            rows = min(block_height(job), job.n - start)
            load(job, job.views.columns, start, rows)
            load(job, job.views.mask, start, rows)
            for i in range(rows):
                _step(job, min(start + i, job.cov.shape[0]), i)
            store(job, job.views.innovations, start, rows, -1)
        store_outputs(job, -1)


@subroutine
def _step(job: Any, t: int, i: int) -> None:
    a, cov, first, state, values = job.predictors, job.cov, job.first, job.state, job.columns
    (order, count), observed = state.shape, job.mask[i] != 0.0
    # The covariance of the new value with itself, and then with each value before it.
    var = job.variances[t]
    for k in range(order):
        total = full(cov[0, 0], 0.0)
        for j in range(order):
            total = total + a[t, j] * cov[j, k]
        first[k + 1], var = total, var + real(total * conj(a[t, k]))
    first[0], weight = var, where(observed, 1.0 / var, 0.0)
    for j in range(order - 1, -1, -1):
        for k in range(order - 1, -1, -1):
            before = cov[j - 1, k - 1] if j and k else conj(first[j]) if j else first[k]
            cov[j, k] = before - conj(first[j]) * weight * first[k]
    add_exactly(job.logs, 0, log(where(observed, var, 1.0)))

    for k in range(count):
        predicted = full(cov[0, 0], 0.0)
        for j in range(order):
            predicted = predicted + a[t, j] * state[j, k]
        error = where(observed, values[i, k] - predicted, 0.0)
        for j in range(order - 1, -1, -1):
            state[j, k] = (state[j - 1, k] if j else predicted) + conj(first[j]) * weight * error
        values[i, k] = error * sqrt(weight)


KERNEL = Kernel(4, kalman, FIELDS)


def run(ar: Any, columns: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    real = np.finfo(columns.dtype).dtype
    arrays = columns, mask, ar.predictors.astype(columns.dtype), ar.variances.astype(real)
    return threads.run(_job(*map(Layout.of, arrays), cores()), arrays)


@functools.lru_cache(16)
def _job(columns: Layout, mask: Layout, predictors: Layout, variances: Layout, cores: int) -> Job:
    (*_, n, count), order, dtype = columns.shape, predictors.shape[-1], columns.dtype
    filters = np.broadcast_shapes(mask.shape[:-1], variances.shape[:-1])
    batch, height = np.broadcast_shapes(columns.shape[:-2], filters), block_rows(dtype)
    operands = {
        "columns": Operand(columns, STREAMED),
        "mask": Operand(mask, STREAMED),
        "predictors": Operand(predictors, INPUT),
        "variances": Operand(variances, INPUT),
        "innovations": Operand(Layout.dense((*batch, n, count), dtype), STREAMED_OUTPUT),
        "logdet": Operand(Layout.dense(filters, variances.dtype), OUTPUT),
    }
    values = {
        "n": n,
        "columns": (height, count),
        "innovations": Part("columns", 0, 0, (height, count)),
        "predictors": (order + 1, order),
        "cov": (order, order),
        "first": (1, order + 1),
        "state": (order, count),
        "mask": (1, height),
        "variances": (1, order + 1),
        "logs": (2, 1),
        "logdet": Part("logs", 0, 0, (1, 1)),
    }
    grid = across_problems(operands, batch, n * (100 + 10 * order * (order + count)), dtype)
    return plan(KERNEL, dtype, values, operands, len(batch), grid, cores)
