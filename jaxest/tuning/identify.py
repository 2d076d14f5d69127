"""Whether every change of the prior and the scale changes some problem's covariance."""

from typing import Any

import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import conj, hermitian, namespace, repeat
from jaxest.core.product import matmul
from jaxest.tuning.evidence import in_frame
from jaxest.tuning.families import Directions
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Pool

LEAST = 1e-10  # of the Fisher information, where a design like the pool's mean has 1
SAMPLE = 256  # problems, which usually settle it


def is_determined(directions: Directions, pool: Pool, plan: Plan) -> Array:
    if namespace(pool.Z) is np and len(pool.Z) > SAMPLE:
        sample = pool._replace(Z=pool.Z[:: len(pool.Z) // SAMPLE + 1])
        if _is_definite(directions, sample, plan):
            return np.array(True)  # type: ignore[return-value]
    return _is_definite(directions, pool, plan)


def _is_definite(directions: Directions, pool: Pool, plan: Plan) -> Array:
    """Conjugate gradients take a vector to its part in the null space of the Fisher information.

    They only apply that matrix, which for a full prior has q⁴ entries.
    """
    xp, Z = namespace(pool.Z), in_frame(pool, pool.varying.basis * pool.size**0.5).Z
    grams, share = matmul(hermitian(Z), Z), pool.count / pool.size
    mean = plan.total(share * grams.sum(0))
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
        result = plan.total(share * matmul(matmul(grams, change), grams).sum(0))
        if plan.learn_scale:  # less what a change of the scale can stand in for
            along = (conj(mean) * change).real.sum() * pool.size / xp.maximum(pool.dimension, 1)
            result = result - along * mean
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
