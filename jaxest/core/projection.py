"""Many responses per design: factor each design once, and project its responses by matmul."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxest.core import householder, qr, triangle
from jaxest.core.batches import batch_shape, map_chunks, take
from jaxest.core.matmuls import long_times, times
from jaxest.core.route import Route
from jaxest.core.sums import long_length
from jaxest.core.types import PER_DESIGN, Prior, Rows, Solution, finish, used, weighted

RESPONSES = 8  # with fewer responses per design, the ladder is faster although it repeats work
UNBLOCKED = 1024  # rows in one product: no condition number multiplies its rounding


def design_batch(rows: Rows, prior: Prior | None, ndim: int) -> tuple[int, ...] | None:
    """The batch shape of the designs, if enough responses share each to project them."""
    designs = batch_shape((rows._replace(y=None), prior and prior._replace(mean=None)), ndim)  # type: ignore[arg-type]
    batch = batch_shape((rows, prior), ndim)
    responses = math.prod(b for b, d in zip(batch, designs, strict=True) if d == 1)
    return designs if responses >= RESPONSES else None


def solve(rows: Rows, prior: Prior | None, designs: tuple[int, ...], route: Route) -> Solution:
    ndim = len(designs)
    batch = batch_shape((rows, prior), ndim)
    order = sorted(range(ndim), key=lambda axis: designs[axis] == 1)
    count, (n, p) = math.prod(designs), rows.X.shape[-2:]
    responses = math.prod(batch) // count

    def by_design(x: Array) -> Array:
        """As (designs, responses, last axis), where either of the first two may be shared."""
        varies = {designs[axis] > 1 for axis in range(ndim) if x.shape[axis] > 1}
        shape = [b if (d > 1) in varies else 1 for b, d in zip(batch, designs, strict=True)]
        x = jnp.broadcast_to(x, (*shape, x.shape[-1])).transpose(*order, ndim)
        return x.reshape(count if True in varies else 1, -1, x.shape[-1])

    y_and_mean = jax.tree.map(by_design, (rows.y, prior and prior.mean))
    design = rows._replace(y=None), prior and prior._replace(mean=None)  # type: ignore[arg-type]
    limit = route.chunk_bytes // (rows.y.dtype.itemsize * (n + 4 * p))

    def chunk(start: Array, size: int) -> Solution:
        fetch = lambda: take(y_and_mean, (count,), start, size)  # noqa: E731
        return _project(*take(design, designs, start, size), fetch, (size, responses), limit, route)

    solution = map_chunks(chunk, count, limit // (responses + 4 * p))

    def restore(name: str, x: Array) -> Array:
        if name in PER_DESIGN:
            return x.reshape(designs + x.shape[1:])
        x = x.reshape(*(batch[axis] for axis in order), *x.shape[2:])
        return x.transpose(*np.argsort(order), *range(ndim, x.ndim))

    return Solution(*(restore(*member) for member in solution._asdict().items()))


def _project(
    rows: Rows, prior: Prior | None, fetch: Any, shape: tuple[int, int], limit: int, route: Route
) -> Solution:
    (count, responses), (n, p) = shape, rows.X.shape[1:]
    working, dtype = route.working_dtype(rows.X), fetch()[0].dtype
    w = rows.weight(working)
    X, nobs, *census = householder.whitened(rows.X.astype(working), w)
    status = householder.faults(rows, prior, nobs, *census)
    Q, R = qr.orthogonal_factors(jnp.broadcast_to(X, (count, n, p)), rows.X.dtype, route)
    inverse = triangle.invert(R, prior, rows.X.dtype)
    # Rounding these costs no more than the rounding of y, so the products run in the data's type.
    Q = Q.astype(dtype)
    maps = inverse._replace(
        **{k: getattr(inverse, k).astype(dtype) for k in ("factor", "range", "penalty")}
    )
    root = None if w is None else jnp.sqrt(w)[:, None].astype(jnp.finfo(dtype).dtype)
    # One product over all responses reads them in place, where a chunk would be copied first.
    at_once = root is None and 4 * p <= n <= UNBLOCKED and count == 1 and dtype.kind != "c"
    projections = fetch()[0] @ Q if at_once else None

    def chunk(start: Array, size: int) -> Solution:
        y, mean, c = jax.tree.map(
            lambda x: x if x.shape[1] == 1 else lax.dynamic_slice_in_dim(x, start, size, 1),
            (*fetch(), projections),
        )
        y = jnp.broadcast_to(weighted(root, used(root, y)), (count, size, n))
        c = (
            long_times(y, jnp.conj(Q), UNBLOCKED)
            if c is None
            else jnp.broadcast_to(c, (count, size, p))
        )
        beyond = long_length(lambda: y - times(c, Q.mT))
        response = householder.respond(R, maps, mean, c, beyond)
        solution = householder.assemble(inverse, response, nobs, status)
        own = householder.with_overflow(solution.status[:, None], solution.coef, dtype)
        return finish(solution, dtype, own, solution.status)

    def per_response(start: Array, size: int) -> dict[str, Array]:
        return {k: v for k, v in chunk(start, size)._asdict().items() if k not in PER_DESIGN}

    members = map_chunks(per_response, responses, limit // count, axis=1)
    solution = chunk(jnp.array(0), 1)._replace(**members)
    return solution._replace(nobs=jnp.broadcast_to(solution.nobs, (count,)))
