"""Long tables: labels become groups, and each group's rows one compressed problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.arrays import namespace
from jaxest.core.segments import Segments, Tiling, compress_segments, tile_length
from jaxest.core.types import Rows
from jaxest.covariance import Isotropic
from jaxest.host.dispatch import run
from jaxest.host.stored import with_leading_axes
from jaxest.inference import sandwich
from jaxest.inference.estimate import Estimate
from jaxest.inputs.checks import Call, refuse_correlated
from jaxest.inputs.problem import Options, Problem, batch_ndims, batch_of, row_part, run_problem
from jaxest.model import estimates
from jaxest.model.rows import as_problem, whitened_rows
from jaxest.status import Status, flag


@dataclass
class Table:
    codes: Any  # each row's group, or the number of groups for a row that has none
    segments: Segments
    tiling: Tiling

    def run(self, function: Callable[..., Any], problem: Problem, *static: Any) -> Any:
        """`function(problem, codes, segments, tiling, *static)`, on the table as a whole."""
        operands = aligned(problem), self.codes, self.segments
        return run(function, operands, 0, self.tiling, *static)

    def compressed(self, problem: Problem, options: Options) -> Problem:
        """The problem with a triangle per group, and its other arguments as they were."""
        return with_arguments(self.run(compressed, row_part(problem), options), problem)


def aligned(problem: Problem) -> Problem:
    """With as many batch axes in each argument that has an entry per row."""
    rows = row_part(problem)
    ndims = batch_ndims(rows)
    ndim = max(jax.tree.leaves(ndims))
    rows = jax.tree.map(lambda leaf, own: with_leading_axes(leaf, ndim - own), rows, ndims)
    return with_arguments(rows, problem)


def table_of(call: Call) -> Table | None:
    problem, codes = call.problem, call.codes
    if call.names.groups is None:
        return None
    refuse_correlated(problem, "groups=")
    (total, p), count = problem.X.shape[-2:], len(call.names.groups.values)
    if total == 0 or count == 0:
        raise ValueError("With groups=, the table needs at least one row, but X has none.")
    batch = *batch_of(row_part(problem)), count
    own = batch_of_arguments(problem)
    if len(own) > len(batch) or any(
        a not in (1, b) for a, b in zip(own[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(
            f"There are {count} groups, on the last of the batch axes {batch}, but the prior, "
            f"noise or scale has the batch axes {own}."
        )

    length = tile_length(total, count, p + 1)
    if isinstance(codes, jax.Array):
        segments = Segments(jnp.argsort(codes), jnp.bincount(codes, length=count + 1)[:-1])
        tiles, largest = total // length + count, total
    else:
        segments = _sorted(codes, count)
        tiles = int(np.maximum(1, -(-segments.sizes // length)).sum())
        largest = int(segments.sizes.max(initial=1))
    longest = 2 ** math.ceil(math.log2(max(1, largest / length)))
    return Table(codes, segments, Tiling(length, tiles, longest))


def _sorted(codes: np.ndarray, count: int) -> Segments:
    """Transposing a sparse matrix is a counting sort, several times as fast as a stable argsort."""
    from scipy.sparse import csr_array  # slow to import

    rows = len(codes)
    entries = np.ones(rows, bool), codes, np.arange(rows + 1, dtype=np.int32)
    by_group = csr_array(entries, (rows, count + 1)).tocsc()
    return Segments(by_group.indices, np.diff(by_group.indptr)[:count])  # type: ignore[arg-type]


def stray_labels(rows: Rows, stray: Array) -> Array:
    """The status of a whole call, given which rows have no group."""
    w = rows.weight()
    found = flag((stray if w is None else stray & (w != 0)).any(), Status.INVALID_LABEL)
    return found[(None,) * (rows.y.ndim - 1)]


def labelled_rows(problem: Problem, codes: Array, segments: Segments, options: Options) -> Rows:
    rows = whitened_rows(problem, options).rows
    if namespace(codes) is np:  # NumPy's labels have been checked
        return rows
    return rows._replace(status=stray_labels(rows, codes == len(segments.sizes)))


def compressed(
    problem: Problem, codes: Array, segments: Segments, tiling: Tiling, options: Options
) -> Problem:
    rows = labelled_rows(problem, codes, segments, options)
    return as_problem(compress_segments(rows, segments, tiling, with_ones=True))


def with_arguments(rows: Problem, problem: Problem) -> Problem:
    """Those rows, with the problem's arguments that are per group."""
    noise = problem.noise if isinstance(problem.noise, Isotropic) else rows.noise
    return rows._replace(
        noise=noise, prior=problem.prior, prior_mean=problem.prior_mean, scale=problem.scale
    )


def batch_of_arguments(problem: Problem) -> tuple[int, ...]:
    return batch_of(with_arguments(Problem(np.empty((0, 0))), problem))


def with_robust_errors(
    problem: Problem,
    codes: Array,
    segments: Segments,
    tiling: Tiling,
    options: Options,
    estimate_scale: bool,
    kind: str,
) -> Estimate:
    """Least squares with robust errors, which need a second pass over the table."""
    rows = row_part(problem)
    triangles = with_arguments(compressed(rows, codes, segments, tiling, options), problem)
    return sandwich.with_robust_errors(
        run_problem(estimates.estimate, triangles, options, estimate_scale),
        whitened_rows(rows, options).rows,
        kind,
        codes,
        lambda rows: compress_segments(rows, segments, tiling, with_ones=False),
    )
