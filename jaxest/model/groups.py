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
from jaxest.inference import sandwich
from jaxest.inference.estimate import Estimate
from jaxest.inputs.checks import check_count, check_indexes, refuse_correlated
from jaxest.inputs.labels import Labels, encode
from jaxest.inputs.problem import Options, Problem, batch_of, run_problem
from jaxest.model import estimates
from jaxest.model.rows import as_problem, whitened_rows
from jaxest.status import Status, flag

MOST_ROWS = 2_000_000_000  # so that 32 bits can number them


@dataclass
class Table:
    labels: Labels
    codes: Any  # each row's group, or the number of groups for a row that has none
    segments: Segments
    tiling: Tiling

    def run(self, function: Callable[..., Any], problem: Problem, *static: Any) -> Any:
        """`function(problem, codes, segments, tiling, *static)`, on the table as a whole."""
        return run(function, (problem, self.codes, self.segments), 0, self.tiling, *static)

    def compressed(self, problem: Problem, options: Options) -> Problem:
        """The problem with a triangle per group, and its other arguments as they were."""
        return with_arguments(self.run(compressed, row_part(problem), options), problem)


def check(groups: Any, num_groups: int | None, problem: Problem, y: Any) -> Table | None:
    """`y` is as the caller gave it."""
    if groups is None:
        if num_groups is not None:
            raise ValueError("num_groups= needs groups=, with one label per row.")
        return None
    check_indexes(y=y, groups=groups)
    rows = row_part(problem)
    refuse_correlated(problem, "groups=")
    if batch := batch_of(rows):
        raise ValueError(
            f"With groups=, X must be (N, p) and y (N,), but they have the batch axes {batch}. "
            "Fit one response at a time."
        )
    total, p = problem.X.shape
    if total == 0:
        raise ValueError("With groups=, the table needs at least one row, but X has none.")
    if total > MOST_ROWS:
        raise ValueError(
            f"A table takes at most {MOST_ROWS} rows, but X has {total}. Split it by group."
        )
    count = None if num_groups is None else check_count("num_groups", num_groups)
    labels, codes = encode(groups, count, total, problem.where)
    count = len(labels.values)
    if (batch := batch_of(problem)) not in ((), (1,), (count,)):
        raise ValueError(
            f"There are {count} groups, but the prior, noise or scale has the batch axes {batch}."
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
    return Table(labels, codes, segments, Tiling(length, tiles, longest))


def row_part(problem: Problem) -> Problem:
    """The arguments that have an entry per row."""
    noise = None if isinstance(problem.noise, Isotropic) else problem.noise
    return problem._replace(noise=noise, prior=None, prior_mean=None, scale=None)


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
    return flag((stray if w is None else stray & (w != 0)).any(), Status.INVALID_LABEL)


def compressed(
    problem: Problem, codes: Array, segments: Segments, tiling: Tiling, options: Options
) -> Problem:
    rows = whitened_rows(problem, options).rows
    if namespace(codes) is not np:  # NumPy's labels have been checked
        rows = rows._replace(status=stray_labels(rows, codes == len(segments.sizes)))
    return as_problem(compress_segments(rows, segments, tiling, with_ones=True))


def with_arguments(triangles: Problem, problem: Problem) -> Problem:
    noise = problem.noise if isinstance(problem.noise, Isotropic) else None
    return triangles._replace(
        noise=noise, prior=problem.prior, prior_mean=problem.prior_mean, scale=problem.scale
    )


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
