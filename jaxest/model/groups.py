"""Long tables: labels become groups, and each group's rows one compressed problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxest.core.segments import Segments, Tiling, compress_segments, tile_length
from jaxest.covariance import Isotropic
from jaxest.host.dispatch import run
from jaxest.inputs.checks import check_count, check_indexes, refuse_correlated
from jaxest.inputs.labels import Labels, encode
from jaxest.inputs.problem import Options, Problem, batch_of, unrounded
from jaxest.model import reduction
from jaxest.model.noise import whitened_rows


@dataclass
class Table:
    labels: Labels
    codes: Any  # each row's group
    segments: Segments
    tiling: Tiling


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
    labels, codes = encode(
        groups, None if num_groups is None else check_count("num_groups", num_groups), total
    )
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
        segments = Segments(_stable_order(codes), np.bincount(codes, minlength=count))  # type: ignore[arg-type]
        tiles, largest = (
            int(np.maximum(1, -(-segments.sizes // length)).sum()),
            int(segments.sizes.max(initial=1)),
        )
    longest = 2 ** math.ceil(math.log2(max(1, largest / length)))
    return Table(labels, codes, segments, Tiling(length, tiles, longest))


def row_part(problem: Problem) -> Problem:
    """The arguments that have an entry per row."""
    noise = None if isinstance(problem.noise, Isotropic) else problem.noise
    return problem._replace(noise=noise, prior=None, prior_mean=None, scale=None)


def _stable_order(codes: np.ndarray) -> np.ndarray:
    """Sorting keys that hold the row number is several times as fast as a stable argsort."""
    bits = len(codes).bit_length()
    index = np.int32 if bits < 32 else np.int64
    if (codes[:-1] <= codes[1:]).all():
        return np.arange(len(codes), dtype=index)
    keys = codes.astype(np.int64) << bits
    keys |= np.arange(len(codes))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys.astype(index)


def reduced(
    problem: Problem, options: Options, codes: Array, segments: Segments, tiling: Tiling
) -> Problem:
    """One compressed problem per group, from the `row_part` of a table."""
    whitened, count = whitened_rows(problem, options), len(segments.sizes)
    nobs, logdet = (
        segments.sizes.astype(jnp.int32),
        jnp.zeros(count, jnp.finfo(options.dtype).dtype),
    )
    if (w := whitened.rows.weight()) is not None:
        nobs = jax.ops.segment_sum((w != 0).astype(jnp.int32), codes, count)
        logdet = jax.ops.segment_sum(-whitened.rows.log_weights(), codes, count)
    rows = compress_segments(whitened.rows, segments, tiling, with_ones=True)
    return reduction.as_problem(rows, nobs, logdet, with_constant=True)


def reduce(problem: Problem, options: Options, table: Table) -> Problem:
    """The problem with one compressed entry per group, and its other arguments as they were."""
    return with_arguments(run_table(reduced, row_part(problem), options, table), problem)


def with_arguments(compressed: Problem, problem: Problem) -> Problem:
    noise = problem.noise if isinstance(problem.noise, Isotropic) else None
    return compressed._replace(
        noise=noise, prior=problem.prior, prior_mean=problem.prior_mean, scale=problem.scale
    )


def run_table(
    function: Callable[..., Any], problem: Problem, options: Options, table: Table, *static: Any
) -> Any:
    """`function(problem, options, codes, segments, tiling, *static)`, on the table as a whole."""
    return run(
        _on_table,
        (problem, table.codes, table.segments),
        0,
        function,
        options,
        table.tiling,
        *static,
        traced=True,
    )


def _on_table(
    problem: Problem,
    codes: Array,
    segments: Segments,
    function: Any,
    options: Options,
    *static: Any,
) -> Any:
    return unrounded(problem, function, options, codes, segments, *static)
