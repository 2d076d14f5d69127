"""Whether every change of the prior and the scale changes some problem's covariance."""

from typing import Any

import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import conj, hermitian, hermitian_part, namespace, repeat
from jaxest.core.product import matmul
from jaxest.tuning.columns import normalise
from jaxest.tuning.evidence import in_frame
from jaxest.tuning.families import Directions
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Pool

LEAST = 1e-10  # of the Fisher information, where a design like the pool's mean has 1
SAMPLE = 256  # problems, which usually settle it


def is_determined(directions: Directions, pool: Pool, plan: Plan) -> Array:
    """In what the learned mean leaves of the data."""
    k, rank = len(pool.centre), len(pool.centre) - pool.learned.unseen.trace().real
    free = pool.dimension - (0 if plan.reml else rank)
    Z, X = in_frame(pool, pool.varying.basis * pool.size**0.5).Z, pool.J[..., :k]
    # The rows that no prior reaches fix the scale. A part of the pool then shows at most the whole.
    has_scale = not plan.learn_scale or (namespace(Z) is np and free > pool.size * plan.varying)
    if namespace(Z) is np and has_scale and len(Z) > SAMPLE > 4 * k:
        Z_part, X_part = (a[:: len(Z) // SAMPLE] for a in (Z, X))
        X_part = X_part @ normalise(X_part.reshape(Z_part[..., 0].size, k), plan.cutoff).basis
        if _is_definite(directions, Z_part, X_part, 1, len(Z_part), None, plan):
            return np.array(free > 0.5)  # type: ignore[return-value]
    rows = namespace(Z).maximum(free, 1) if plan.learn_scale else None
    return _is_definite(directions, Z, X, pool.count, pool.size, rows, plan) & (free > 0.5)


def _is_definite(
    directions: Directions, Z: Array, X: Array, count: Any, size: Any, rows: Any, plan: Plan
) -> Array:
    """Conjugate gradients take a vector to its part in the null space of the Fisher information.

    They only apply that matrix, which for a full prior has q⁴ entries. X is orthonormal over the
    pool. With a number of `rows`, the scale is learned too.
    """

    def average(a: Array) -> Array:
        return plan.total(count / size * a.sum(0))  # type: ignore[no-any-return]

    xp, G, U = namespace(Z), matmul(hermitian(Z), Z), matmul(hermitian(Z), X)
    H = matmul(U, hermitian(U))
    mean = average(G - H)
    start = xp.asarray(np.random.default_rng(0).normal(size=directions.size))
    if directions.gram is None:
        turn, start = None, directions.weights(directions.matrix(start))
    else:  # to orthonormal directions, without parameters that say the same thing twice
        sizes = xp.sqrt(directions.gram.diagonal())
        sizes = xp.where(sizes > 0, sizes, np.inf)
        values, vectors = linalg.eigh(directions.gram / sizes / sizes[:, None])
        kept = values > 1e-12
        turn, start = xp.where(kept, vectors / xp.sqrt(values), 0) / sizes[:, None], start * kept

    def information(weights: Array) -> Array:
        change = directions.matrix(weights if turn is None else turn @ weights)
        moved = matmul(change, U).reshape(len(U) * len(change), U.shape[-1])
        across = plan.total(count * (hermitian(U.reshape(moved.shape)) @ moved))
        own = hermitian_part(average(matmul(matmul(G, change), G - 2 * H)))
        result = own + average(matmul(matmul(U, across), hermitian(U)))
        if rows is not None:  # less what a change of the scale can stand in for
            result = result - mean * (conj(mean) * change).real.sum() * size / rows
        weights = directions.weights(result)
        return weights if turn is None else weights @ turn

    def is_open(x: Array, image: Array) -> Array:
        return (x @ x > 1e-14) & (x @ image < LEAST * (x @ x))

    def unsettled(state: Any) -> Array:
        x, image, _, steps = state
        return (x @ x > 1e-14) & ~is_open(x, image) & (steps < min(10 * len(x) + 20, 2000))

    def step(state: Any) -> Any:
        x, image, direction, steps = state
        change = information(direction)
        size = (image @ image) / (direction @ change)
        after = image - size * change
        turned = after + (after @ after) / (image @ image) * direction
        return x - size * direction, after, turned, steps + 1

    image = information(start)
    x, image, _, _ = repeat(unsettled, step, (start, image, image, 0), xp)
    return ~is_open(x, image)
