"""One launch from rows to their triangles or solutions, by tracing `core.steps`."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu

from jaxest.core import algebra, fields, steps
from jaxest.core.entries import Complex, larger, where
from jaxest.core.gpu.matrices import workspace
from jaxest.core.gpu.transfer import THREADS, Store, read, write
from jaxest.core.types import member_type

REAL = ("weights", "mask", "flat", "given_status")
RUN = 256  # rows, which one triangle absorbs in sequence


class Task(NamedTuple):
    problems: int
    n: int
    p: int
    dtype: np.dtype
    height: int  # of a block of rows
    omit_nan: bool
    has_constant: bool
    wanted: tuple[str, ...]
    transposed: frozenset[str]  # the inputs that have their problems last

    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Each wanted member as a row of real numbers per problem, and which are `unsure`."""
        outputs = {"unsure": jax.ShapeDtypeStruct((self.problems, 1), np.int8)}
        for name in self.wanted:
            shape, kind = member_type(name, self.p, self.has_constant, self.dtype)
            parts, kind = (2, np.finfo(kind).dtype) if np.dtype(kind).kind == "c" else (1, kind)
            outputs[name] = jax.ShapeDtypeStruct((self.problems, parts * math.prod(shape)), kind)
        return outputs


@functools.partial(jax.jit, static_argnums=0, inline=True)  # so that it is traced once
def launch(task: Task, inputs: Mapping[str, Array]) -> dict[str, Array]:
    outputs = task.outputs()

    def body(*refs: Any) -> None:
        # The last block overlaps the one before, and writes the same values again.
        first = jnp.minimum(lax.axis_index("block") * THREADS, np.int32(task.problems - THREADS))
        names = [*inputs, *outputs]
        stores = [
            Store(ref, first, name in task.transposed)
            for name, ref in zip(names, refs, strict=True)
        ]
        fit(task, dict(zip(names, stores, strict=True)))

    results = mosaic_gpu.kernel(
        body,
        out_type=list(outputs.values()),
        grid=(-(-task.problems // THREADS),),
        grid_names=("block",),
        compiler_params=mosaic_gpu.CompilerParams(
            lowering_semantics=mosaic_gpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )(*inputs.values())
    return dict(zip(outputs, results, strict=True))


def fit(task: Task, stores: Mapping[str, Store]) -> None:
    real = np.finfo(task.dtype).dtype
    # A loop's state must be spread over the threads from the start, which a constant is not.
    any_number = (
        next(store for store in stores.values() if not store.is_shared).number(0).astype(real)
    )
    zero = (any_number < any_number).astype(real)
    shapes = fields.of_rows(task.p, task.has_constant, 1, task.height, task.omit_nan, stores)
    shapes |= fields.of_solution(task.p, task.has_constant, 1, stores)
    shapes |= {"mask": (1, task.height), "run": shapes["T"]}
    job = workspace(shapes, ("A", "weights", "mask"), zero)

    _reduce(job, task, {name: stores[name] for name in fields.ROWS if name in stores})
    others = stores.keys() - {*fields.ROWS, *task.wanted, "unsure"}
    _load(job, task, {name: stores[name] for name in sorted(others)}, 0)
    job.row_status[0] = larger(job.row_status[0], job.given_status[0])
    unsure = steps.leaves_range(job.peaks)
    if job.solves:
        unsure |= steps.solve(job)
        steps.finish(job)
    if job.has_prior:
        unsure |= steps.is_short(job)

    write(stores["unsure"], [unsure])
    for name in task.wanted:
        matrix = getattr(job, name)
        values = [matrix[index] for index in matrix.indices()]
        if stores[name].ref.shape[1] > len(values):
            pairs = ((v.real, v.imag) if isinstance(v, Complex) else (v, zero) for v in values)
            values = [part for pair in pairs for part in pair]
        write(stores[name], values)


def _reduce(job: Any, task: Task, stores: Mapping[str, Store]) -> None:
    """The triangle T, with the tallies of its rows."""
    n, height, size, zero = task.n, task.height, job.T.shape[0], job.T.zero
    blocks, per_run = np.int32(-(-n // height)), np.int32(-(-RUN // height))

    def absorb_block(block: Array, state: Any) -> Any:
        job.cells.update(state)
        job.weights[0] = job.mask[0] = job.A[task.p] = 1.0  # unless they are loaded
        # The last block overlaps the one before, and excludes the rows that it repeats.
        start = jnp.minimum(block * height, n - height)
        _load(job, task, stores, start)
        for i in range(-n % height):
            job.mask[0, i] = where(start + i < block * height, 0.0, job.mask[0, i])
        job.weights[0] = where(job.mask[0] != 0.0, job.weights[0], 0.0)
        steps.weigh(job, height)
        algebra.absorb(job.T, job.A, 0, True)
        return {key: job.cells[key] for key in state}

    def absorb_run(run: Array, state: Any) -> Any:
        """Into a triangle of its own, so that rounding does not build up over all the rows."""
        last = jnp.minimum((run + 1) * per_run, blocks)
        own = lax.fori_loop(run * per_run, last, absorb_block, state | empty)
        job.cells.update(own | {key: state[key] for key in empty})
        job.cells.update({("run", *key[1:]): own[key] for key in empty})
        algebra.merge(job.T, job.run, 0, job.A)
        return {key: job.cells[key] for key in state}

    empty = {
        ("T", i, j): Complex(zero, zero) if task.dtype.kind == "c" and i < j else zero
        for i, j in itertools.combinations_with_replacement(range(size), 2)
    }
    tallies = "nobs", "row_status", "log_sums", "peaks"
    state = {(name, *at): zero for name in tallies for at in getattr(job, name).indices()}
    step, count = (absorb_block, blocks) if n <= RUN else (absorb_run, -(-blocks // per_run))
    state = lax.fori_loop(np.int32(0), count, step, state | empty)
    job.cells.clear()
    job.cells.update(state)


def _load(job: Any, task: Task, stores: Mapping[str, Store], row: Any) -> None:
    """Fill each store's matrix, from that row on."""
    matrices, runs = [getattr(job, name) for name in stores], []
    for name, matrix in zip(stores, matrices, strict=True):
        parts = 2 if task.dtype.kind == "c" and name not in REAL else 1
        start = row * (parts * (task.p if name == "X" else 1))
        runs.append((stores[name], start, parts * len(matrix.indices())))
    for matrix, values in zip(matrices, read(runs, np.finfo(task.dtype).dtype), strict=True):
        if len(values) > len(matrix.indices()):
            values = list(map(Complex, values[::2], values[1::2]))  # type: ignore[arg-type]
        for index, value in zip(matrix.indices(), values, strict=True):
            matrix[index] = value
