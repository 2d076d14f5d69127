"""Newton's method for each problem's AR coefficients, with derivatives by differences.

A point holds the inverse tanh of each reflection coefficient, so every point is stationary.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import abs2, conj, constant, finite, joined, namespace, tangent_only
from jaxest.core.product import matvec
from jaxest.model.iteration import until_done

# From points on a new first axis, and the data. It is of order 1, and in double precision.
Deviance = Callable[[Array, Any], Array]
EDGE = float(np.arctanh(0.999))  # the deviance can fall all the way to a random walk
SPACING = 1e-4  # of the differences
LAST_STEP = 1e-4  # which leaves an error of about its square
MOST_STEPS = 300
GRID = 0.7, 0.93, 0.99  # of the first reflection, with either sign


def coefs_at(point: Array, order: int) -> Array:
    """By the Levinson recursion. For complex data, the imaginary parts follow the real ones."""
    xp = namespace(point)
    if point.shape[-1] == order:
        reflections = xp.tanh(point)
    else:
        point = point[..., :order] + 1j * point[..., order:]
        sizes = xp.sqrt(abs2(point) + 1e-30)
        reflections = point * (xp.tanh(sizes) / sizes)
    coefs = reflections[..., :1]
    for k in range(1, order):
        last = reflections[..., k : k + 1]
        coefs = joined([coefs - last * conj(coefs[..., ::-1]), last], -1)
    return coefs


def _local(deviance: Deviance, point: Array, data: Any) -> tuple[Array, Array, Array]:
    """The value, the gradient and the Hessian."""
    xp, size = namespace(point), point.shape[-1]
    units, pairs = np.eye(size), list(itertools.combinations(range(size), 2))
    half = np.array([*units, *(units[i] + units[j] for i, j in pairs)])
    offsets = np.concatenate([0 * units[:1], half, -half])
    values = deviance(point + SPACING * offsets.reshape(-1, *[1] * (point.ndim - 1), size), data)
    centre, up, down = values[0], values[1 : len(half) + 1], values[len(half) + 1 :]
    bends = up + down - 2 * centre
    entries = {(i, i): bends[i] for i in range(size)}
    for k, (i, j) in enumerate(pairs):
        entries[i, j] = entries[j, i] = (bends[size + k] - bends[i] - bends[j]) / 2
    hessian = xp.stack([entries[key] for key in sorted(entries)], -1).reshape(*point.shape, size)
    return centre, xp.moveaxis((up - down)[:size], 0, -1) / (2 * SPACING), hessian / SPACING**2


def _newton(point: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """A root of the inverse Hessian where the point is free to move, and whether it is definite.

    Where the deviance curves downward, the size of that curvature stands in for it.
    """
    xp, identity = namespace(point), np.eye(point.shape[-1])
    free = (abs(point) < EDGE) | (point * gradient > 0)
    hessian = xp.where(free[..., None] & free[..., None, :], hessian, identity)
    sizes, vectors = abs(hessian[..., 0]), xp.ones_like(hessian)
    if len(identity) > 1:
        sizes, vectors = linalg.svd(finite(hessian))
    is_convex = (xp.einsum("...ik,...ij,...jk->...k", vectors, hessian, vectors) > 0).all(-1)
    return vectors * sizes.clip(min=1e-6)[..., None, :] ** -0.5 * free[..., None], is_convex


class _State(NamedTuple):
    point: Array
    value: Array
    move: Array  # the next to try


def minimum(deviance: Deviance, start: Array, data: Any, skip: Array) -> tuple[Array, Array]:
    """The best point, or 0 where it is to be skipped, and whether the search ended."""
    xp = namespace(start)

    def step(state: _State, data: Any) -> tuple[_State, Array]:
        point = xp.clip(state.point + state.move, -EDGE, EDGE)
        value, gradient, hessian = _local(deviance, point, data)
        root, is_convex = _newton(point, gradient, hessian)
        move = -xp.einsum("...ij,...j", root, xp.einsum("...ij,...i", root, gradient))
        size, better = abs(move).max(-1), value <= state.value + 1e-13
        # Along a flat valley, the steps stay long when there is nothing left to gain.
        is_last = (size < LAST_STEP) & is_convex | (-xp.vecdot(gradient, move) < LAST_STEP**2)
        move = xp.where(better[..., None], move / xp.maximum(size, 1)[..., None], state.move / 2)
        after = _State(
            xp.where(better[..., None], point, state.point), xp.fmin(value, state.value), move
        )
        return after, xp.where(better, is_last, abs(move).max(-1) < LAST_STEP**2)

    zeros = start * 0
    first = _State(xp.where(skip[..., None], 0, start), zeros[..., 0] + np.inf, zeros)
    last, done = until_done(step, first, data, skip, MOST_STEPS)
    return xp.clip(finite(last.point + last.move), -EDGE, EDGE), done & (
        skip | (last.value < np.inf)
    )


def change(deviance: Deviance, point: Array, data: Any, live: Array) -> Array:
    """Zeros with the derivative of the best point in the data, by the implicit function theorem."""
    xp, (_, gradient, hessian) = namespace(point), _local(deviance, point, data)
    root = finite(_newton(point, constant(gradient), constant(hessian))[0])
    root = xp.where(live[..., None, None], root, 0)
    return tangent_only(-matvec(root, matvec(root.mT, finite(gradient))))


def best_start(deviance: Deviance, start: Array, data: Any) -> Array:
    """Across wide gaps the deviance is flat around 0, so strong correlations are tried too."""
    xp, first = namespace(start), np.arange(start.shape[-1]) == 0
    points = xp.stack(
        [start, *(xp.where(first, sign * np.arctanh(a), start) for sign in (1, -1) for a in GRID)]
    )
    values = xp.nan_to_num(deviance(points, data), nan=np.inf)
    # Evenly spaced rows may not show the sign. It is then the first, which is positive.
    best = (values <= values.min(0) + 1e-12).argmax(0)
    return xp.take_along_axis(points, best[None, ..., None], 0)[0]


def burg(residuals: Array, order: int) -> Array:
    """Rough reflection coefficients, by Burg's method. A gap counts as a residual of 0."""
    xp, forward, backward, reflections = namespace(residuals), residuals, residuals, []
    for _ in range(order):
        new, old = forward[..., 1:], backward[..., :-1]
        reflections.append(
            finite(2 * xp.vecdot(old, new) / (xp.vecdot(old, old) + xp.vecdot(new, new)))
        )
        own = reflections[-1][..., None]
        forward, backward = new - own * old, old - conj(own) * new
    return xp.stack(reflections, -1)


def start_from(reflections: Array) -> Array:
    """The point near them. It is never 0, which can be a saddle."""
    xp, sizes = namespace(reflections), abs(reflections := finite(reflections))
    point = reflections * xp.arctanh(sizes.clip(max=0.99)) / sizes.clip(min=1e-30) + 0.01
    return joined([point.real, point.imag], -1) if xp.iscomplexobj(point) else point
