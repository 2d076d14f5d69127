"""A long table as a few batches with gaps, for methods that need each group's rows together.

Groups of like size share a batch, so that padding takes only a few times the table's memory.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import namespace, runs
from jaxest.core.batches import per_problem
from jaxest.covariance import Diagonal, Isotropic
from jaxest.host.arrays import is_jax
from jaxest.host.dispatch import run
from jaxest.host.stored import with_leading_axes
from jaxest.inference.estimate import Estimate
from jaxest.inputs.problem import Options, Problem
from jaxest.model.groups import Table, aligned


def run_groups(
    function: Callable[..., Estimate],
    problem: Problem,
    table: Table,
    options: Options,
    *static: Any,
) -> Estimate:
    """`function(problem, options, *static)` for each group's rows, in the table's order."""
    order, sizes = map(np.asarray, table.segments)
    kinds = np.ceil(np.log2(sizes.clip(min=1)) / (2 if is_jax(problem) else 1))  # JAX compiles each
    padded: Any = np.pad(order, (0, max(1, sizes.max())))
    starts, batches = np.cumsum(sizes) - sizes, []
    for members in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
        length = max(1, sizes[members].max())
        index = runs(padded, starts[members], length, -1)
        batches.append((members, np.where(np.arange(length) < sizes[members, None], index, -1)))
    back = np.argsort(np.concatenate([members for members, _ in batches]))
    operands = aligned(problem), batches, back
    return run(_joined, operands, 0, function, options._replace(axis=-1), *static)  # type: ignore[no-any-return]


def _joined(problem: Problem, batches: Any, back: Array, function: Any, *static: Any) -> Estimate:
    xp, ndim = namespace(problem.y), problem.y.ndim
    fits = [per_problem(function(_batch(problem, *own), *static), ndim) for own in batches]
    return jax.tree.map(lambda *parts: xp.concatenate(parts, ndim - 1).take(back, ndim - 1), *fits)  # type: ignore[no-any-return]


def _batch(problem: Problem, members: Array, index: Array) -> Problem:
    ndim, noise = problem.y.ndim, problem.noise

    def rows(a: Any) -> Any:
        return None if a is None else a.take(index, ndim - 1, mode="clip")

    def per_group(a: Any) -> Any:
        a = with_leading_axes(a, ndim - a.ndim)
        return a if a.shape[-1] == 1 else a.take(members, -1)

    inside = with_leading_axes(index >= 0, ndim - 1)
    return Problem(
        rows(problem.X),
        rows(problem.y),
        rows(problem.weights),
        inside if problem.where is None else inside & rows(problem.where),
        noise
        and (
            Isotropic(per_group(noise.var))
            if isinstance(noise, Isotropic)
            else Diagonal(rows(noise.var))
        ),
        scale=None if problem.scale is None else per_group(problem.scale),
        clusters=rows(problem.clusters),
    )
