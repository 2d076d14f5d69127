"""Satterthwaite's degrees of freedom for tests of the learned mean, as lmerTest has them.

An estimated variance v counts as χ² on 2v² / var(v) degrees of freedom. Its variance follows from
its slope in the prior's parameters and from the curvature of the evidence in them.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import abs2, conj, constant, finite, hermitian, namespace, scan
from jaxest.core.product import matmul
from jaxest.core.sums import length
from jaxest.tuning.custom import Written
from jaxest.tuning.evidence import in_frame
from jaxest.tuning.learn import family_of
from jaxest.tuning.optimiser import spread_of
from jaxest.tuning.plan import Plan
from jaxest.tuning.pool import Data, gather

STEP = 1e-4  # of central differences, on parameters of order 1
MOST = 1e9  # degrees of freedom, which stand for a known variance


class Sensitivity(NamedTuple):
    root: Array  # (..., p, k): of the mean's covariance, up to a factor
    slopes: Array  # (..., ·, k, k): its relative change along each independent error of the prior
    rest: Array  # what a profiled scale adds to 1 / dof


def sensitivity(
    data: Data, written: Written | None, point: Array, frame: Array, plan: Plan
) -> Sensitivity:
    data, written, point, frame = jax.tree.map(constant, (data, written, point, frame))
    xp, pool = namespace(point), gather(data, plan)
    family, framed = family_of(plan, pool, written), in_frame(pool, frame)
    centre, _ = family.at(point, framed)
    inverse, k = linalg.upper_inverse(centre.mean_factor), len(pool.centre)

    def at(_: None, rows: tuple[Array]) -> tuple[None, Array]:
        evaluation, gradient = family.at(point + rows[0].reshape(point.shape), framed)
        root = inverse @ evaluation.mean_factor
        relative = root @ hermitian(root) * (evaluation.scale / centre.scale)
        return None, xp.append(gradient, relative)

    steps = STEP * (0.01 + abs(point.ravel()))
    values = scan(at, None, (xp.concatenate([xp.diag(steps), -xp.diag(steps)]),))
    # A parameter at the edge of what is valid drops out, as a variance of zero does.
    slopes = finite(values[: point.size] - values[point.size :]) / (2 * steps[:, None])
    spread = spread_of(slopes[:, : point.size].real)
    root = xp.pad(pool.learned.basis @ centre.mean_factor, [(plan.given, 0), (0, 0)])[plan.back]
    profiled = plan.learn_scale and written is None
    return Sensitivity(
        root,
        (spread.T @ slopes[:, point.size :]).reshape(-1, k, k),
        profiled / xp.maximum(pool.dimension, 1),
    )


def dof(own: Sensitivity, rows: Any) -> Array:
    """Of the test of each of the rows, or for None, of each coefficient."""
    return _along(own, own.root if rows is None else matmul(rows, own.root))


def _along(own: Sensitivity, roots: Array) -> Array:
    xp, sizes = namespace(roots), length(roots)[..., None]
    units = (roots / xp.where(sizes > 0, sizes, 1))[..., None, :, :]
    shares = (matmul(units, own.slopes) * conj(units)).real.sum(-1)
    return 1 / (abs2(shares).sum(-2) + own.rest[..., None]).clip(min=1 / MOST)


def joint_dof(own: Sensitivity, rows: Array, rank: Array) -> Array:
    """Fai and Cornelius's: F gets the mean of the squared t of the rows' principal components."""
    xp, roots = namespace(rank), matmul(rows, own.root)
    roots = roots / abs(roots).max((-2, -1), keepdims=True).clip(min=np.finfo(roots.dtype).tiny)
    values, vectors = linalg.svd(linalg.qr(hermitian(roots))[1])
    each = _along(own, matmul(hermitian(vectors), roots))
    kept = xp.argsort(xp.argsort(-values, -1), -1) < rank[..., None]
    low, high = xp.where(kept, each, MOST).min(-1), xp.where(kept, each, 0).max(-1)
    # The mean of t² is 1 + 2 / (dof − 2), and there is none at 2 or less.
    matched = 2 + rank.astype(each.dtype) / xp.where(kept, 1 / (each - 2), 0).sum(-1)
    return xp.where(high - low < 1e-4 * low, low, xp.where(low > 2, matched, 2))
