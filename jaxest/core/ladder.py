"""The reduction for a design or weights per problem, which each problem climbs as far as it must.

1. One pass forms the Gram matrix, and Cholesky solves it and estimates its condition.
2. Where that is not accurate enough, a second pass repairs it: in double precision if the first was
   in single, and otherwise on the orthogonalised columns.
3. What is left is gathered for Householder QR, in `householder.py`.
"""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core import gram, householder, rungs, small
from jaxest.core.batches import batch_shape, map_chunks, redo, take
from jaxest.core.route import Route
from jaxest.core.selection import Selection
from jaxest.core.types import Prior, Rows, Solution

T = TypeVar("T")
DIRECT = 1 << 14  # of n p² in all: up to here, QR costs less than the branches that would avoid it
SHARED_PRODUCTS = 1 << 23  # the most column products to store for one design, unless y is larger


def solve(rows: Rows, prior: Prior | None, ndim: int, route: Route) -> Solution:
    batch = batch_shape((rows, prior), ndim)
    total, (n, p) = math.prod(batch), rows.X.shape[-2:]

    def by_qr(index: Array, count: int | None = None) -> Solution:
        problems = Selection(rows, batch, index, count)
        return householder.solve(problems, take(prior, batch, index, count), route)

    if total < small.LANES and total * n * (p + 1) ** 2 <= DIRECT:
        solution = _per_problem(by_qr(jnp.array(0), total), total)
    else:
        block = route.rescue_bytes // (route.working_dtype(rows.X).itemsize * (n + 8 * p) * (p + 1))
        # XLA turns a gather of one problem into a slice, and then transposes all of X for it.
        block = max(min(2, total), min(block, total // 64))
        solution = redo(by_qr, *_by_cholesky(rows, prior, batch, route), block)
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), solution)


def _per_problem(results: T, count: int) -> T:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), results)


def _by_cholesky(
    rows: Rows, prior: Prior | None, batch: tuple[int, ...], route: Route
) -> tuple[Solution, Array]:
    """The first two rungs, a chunk at a time, and which problems they leave."""
    total, (n, p), working = math.prod(batch), rows.X.shape[-2:], route.working_dtype(rows.X)
    one_design = rows.X.size == n * p and total >= max(p, small.LANES)
    one_design &= n * p * p <= max(SHARED_PRODUCTS, total * n)
    fused = gram.is_fused(rows.X) and not one_design
    # Double sums cost a loop little, but a matrix product half its speed.
    first = working if fused else rows.X.dtype

    def prepared(dtype: jnp.dtype) -> gram.SharedDesign | None:
        orthogonalise = prior is None and dtype == working == rows.y.dtype and n >= p
        return gram.share(rows.X.astype(dtype).reshape(n, p), orthogonalise) if one_design else None

    shared = prepared(first)
    # A design such as (1, year) need not try single sums in every chunk.
    promising = rungs.one_pass_suffices(rows, route) if one_design and first != working else None

    def chunk(start: Array, count: int) -> tuple[Solution, Array]:
        def attempt(dtype: jnp.dtype, shared: gram.SharedDesign | None) -> tuple[Solution, Array]:
            problems = Selection(rows, batch, start, count)
            results = rungs.climb(problems, take(prior, batch, start, count), shared, dtype, route)
            return _per_problem(results, count)

        quick = jax.jit(lambda: attempt(first, shared), inline=True)
        if first == working:
            return quick()
        all_left = jax.tree.map(jnp.ones_like, jax.eval_shape(quick))
        results = quick() if promising is None else lax.cond(promising, quick, lambda: all_left)
        return lax.cond(
            rungs.are_many(results[1]), lambda: attempt(working, prepared(working)), lambda: results
        )

    # One loop stores no rows, but they should stay in the last cache for the next pass.
    row_cost = 2 * n if one_design else n * p // 4 if fused and p <= gram.ONE_LOOP else n * (p + 1)
    room = route.chunk_bytes // first.itemsize
    # With one design, each chunk reads all the column products, and so takes enough problems.
    limit = max(room // max(row_cost, 1), min(2 * p, total // 4) if one_design else 1)
    return map_chunks(chunk, total, min(limit, room // (3 * (p + 1) ** 2)))
