"""The kernel behind `core.linalg`: a small matrix per lane."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxest.core import algebra, rank
from jaxest.core.cpu.compiler import subroutine
from jaxest.core.cpu.job import INPUT, OUTPUT, Field, Job, Kernel, fields
from jaxest.core.cpu.launch import launch
from jaxest.core.cpu.memory import record_at
from jaxest.core.cpu.planning import Layout, Operand, across_problems, plan
from jaxest.core.cpu.projection import orthogonalise
from jaxest.core.cpu.target import block_rows
from jaxest.core.cpu.worker import advance, join, load_inputs, store_outputs
from jaxest.core.entries import (
    Part,
    abs2,
    any_of,
    conj,
    epsilon,
    full,
    larger,
    less,
    magnitude,
    real,
    sqrt,
    tiny,
    unit,
    where,
)
from jaxest.core.rank import PIVOT_FLOOR
from jaxest.core.route import cores
from jaxest.core.steps import INVALID, NONFINITE

CHOLESKY, DIVIDE, QR, SVD, ABSORPTION, WHITENING = range(6)
SINGLE = 2.0**-23  # its ε
# Each operation's number, and the matrices that its inputs go into and its results come from.
OPERATIONS = {
    "cholesky": (CHOLESKY, ["A"], ["result"]),
    "divide": (DIVIDE, ["A", "square"], ["result"]),
    "qr": (QR, ["A"], ["result", "square"]),
    "absorption": (ABSORPTION, ["A", "square"], ["changes"]),
    "svd": (SVD, ["A"], ["values", "square"]),
    "whitening": (WHITENING, ["A"], ["square", "status"]),
}
FIELDS = {
    **fields(Field.INTEGER, "operation given_in_single"),
    "Q": Field.BLOCK,
    **fields(Field.NUMBERS, "matrix A result square sums changes work"),
    **fields(Field.REALS, "values status"),
}


def factorise(shared: Any) -> None:
    job = record_at(shared, join(shared))
    while advance(job):
        for block in range(job.Q.shape[0]):  # for the rows that only fill up a block
            job.Q[block] = 0.0
        load_inputs(job)
        if job.operation == CHOLESKY:
            algebra.cholesky(job.matrix)
        elif job.operation == DIVIDE:
            algebra.divide(job.matrix, job.square)
        elif job.operation == QR:
            orthogonalise(job.Q, job.square, job.sums, False)
        elif job.operation == SVD:
            _singular_values(job)
        elif job.operation == WHITENING:
            _whitening(job)
        else:
            _absorption(job)
        store_outputs(job, -1)


@subroutine
def _singular_values(job: Any) -> None:
    W, values = job.matrix, job.values
    p, size = W.shape[0], full(values[0], 0.0)
    for j in range(p):
        size = larger(size, algebra.length(W, j, p))
    for i in range(p):
        for j in range(p):
            W[i, j] = W[i, j] * unit(size)
    # Small columns are rotated too, as far as products of their squares stay in range.
    rank.singular_vectors(W, job.square, tiny(size) ** 0.25)
    for j in range(p):
        values[j] = algebra.length(W, j, p) / unit(size)


@subroutine
def _absorption(job: Any) -> None:
    T, changes, work, p = job.square, job.changes, job.work, job.square.shape[0]
    algebra.set_diagonal(changes, 0.0)
    for start in range(0, p, job.Q.shape[1]):
        for i in range(p):
            for j in range(p):
                work[i, j] = T[i, j] + changes[i, j]
        algebra.fill_block(job.Q, job.matrix, start, p - start, 0)
        algebra.absorb(work, job.Q, 0, False)
        for i in range(p):
            for j in range(i, p):
                changes[i, j] = changes[i, j] + work[i, j]


@subroutine
def _whitening(job: Any) -> None:
    """`roots.whitening`. The matrix is factored as its conjugate, so that W is filled by rows."""
    R, W, sizes, p = job.matrix, job.square, job.values, job.matrix.shape[0]
    eps, probe = SINGLE if job.given_in_single else epsilon(sizes[0]), full(sizes[0], 0.0)
    for j in range(p):
        sizes[j] = sqrt(real(R[j, j]))
    invalid = probe > 0.0
    for i in range(p):
        invalid = invalid | (real(R[i, i]) < 0.0)
        for j in range(i, p):
            upper, lower = conj(R[i, j]) * 0.5, R[j, i] * 0.5
            invalid = invalid | (magnitude(upper - lower) > sizes[i] * sizes[j] * (eps**0.5 / 2))
            R[i, j] = upper + lower
            probe = probe + abs2((upper + lower) * 0.0)
    algebra.cholesky(R)
    algebra.set_diagonal(W, 1.0)
    definite = probe == 0.0
    for t in range(p):
        R[t, t], inflation = 1.0 / real(R[t, t]), full(probe, 0.0)
        for i in range(t, -1, -1):
            total = W[t, i]
            for j in range(t, i, -1):
                total = less(total, R[i, j], W[t, j])
            W[t, i] = total = total * real(R[i, i])
            inflation = inflation + abs2(total * sizes[i])
        definite = definite & (inflation * (PIVOT_FLOOR * eps) < 1.0)
    status = where(definite, 0.0, where(probe == 0.0, INVALID, NONFINITE))
    job.status[0] = status = where(invalid, INVALID, status)
    if any_of(status > 0.0):
        for t in range(p):
            for i in range(t + 1):
                W[t, i] = where(status > 0.0, 1.0 if i == t else 0.0, W[t, i])


KERNEL = Kernel(2, factorise, FIELDS)


def suit(name: str, batch: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Few large matrices are faster in LAPACK, and many large ones no slower."""
    n, p = shape
    return name in OPERATIONS and p <= (32 if math.prod(batch) < 4 else 64) and 0 < n * p <= 1 << 15


def run(name: str, matrices: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    outputs = tuple(Layout.dense(result.shape, result.dtype) for result in results)
    return launch(_job(name, tuple(map(Layout.of, matrices)), outputs, cores()), matrices)


@functools.lru_cache(64)
def _job(name: str, inputs: tuple[Layout, ...], outputs: tuple[Layout, ...], cores: int) -> Job:
    operation, sources, targets = OPERATIONS[name]
    dtype, (*batch, n, p) = inputs[0].dtype, inputs[0].shape
    dtype = np.promote_types(dtype, np.float64) if operation == WHITENING else dtype
    ndim, height = len(batch), block_rows(dtype)
    operands = {key: Operand(a, INPUT) for key, a in zip(sources, inputs, strict=True)}
    operands |= {key: Operand(a, OUTPUT) for key, a in zip(targets, outputs, strict=True)}
    cycles = n * p * (p + 10) * (20 if operation == SVD else 1)
    grid = across_problems(operands, outputs[0].shape[:ndim], cycles, dtype)

    # QR works on columns that are runs of blocks, and the others on a plain matrix.
    blocks = -(-n // height) if operation == QR else 0
    place = Part("Q", 0, 0, (n, p), (0, 1), (blocks, 0)) if blocks else Part("matrix", 0, 0, (n, p))
    values = {
        "operation": operation,
        "given_in_single": inputs[0].dtype.char in "fF",
        "Q": (p * max(blocks, operation == ABSORPTION), height),
        "matrix": (0 if blocks else n, p),
        "A": place,
        "result": place,
        **dict.fromkeys(["square", "changes", "work"], (p, p)),
        "sums": (2, p),
        "values": (1, p),
        "status": (1, 1),
    }
    return plan(KERNEL, dtype, values, operands, ndim, grid, cores)
