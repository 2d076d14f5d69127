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
MOST_STEPS = 100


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
    offsets = np.array([0 * units[0], *units, *-units, *(units[i] + units[j] for i, j in pairs)])
    values = deviance(point + SPACING * offsets.reshape(-1, *[1] * (point.ndim - 1), size), data)
    centre, up, down = values[0], values[1 : size + 1], values[size + 1 : 2 * size + 1]
    entries = {(i, i): up[i] + down[i] - 2 * centre for i in range(size)}
    for k, (i, j) in enumerate(pairs):
        entries[i, j] = entries[j, i] = values[2 * size + 1 + k] - up[i] - up[j] + centre
    hessian = xp.stack([entries[key] for key in sorted(entries)], -1).reshape(*point.shape, size)
    return centre, xp.moveaxis(up - down, 0, -1) / (2 * SPACING), hessian / SPACING**2


def _newton(point: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
    """A root of the inverse Hessian in the coordinates that are free to move, and if it is that.

    Where the deviance does not curve upward, the sizes of the Hessian's diagonal stand in for it.
    """
    xp, identity = namespace(point), np.eye(point.shape[-1])
    free = (abs(point) < EDGE) | (point * gradient > 0)
    hessian = xp.where(free[..., None] & free[..., None, :], hessian, identity)
    sizes = abs(hessian.diagonal(axis1=-2, axis2=-1)).clip(min=1e-6)
    root = hessian**-0.5 if len(identity) == 1 else linalg.upper_inverse(linalg.cholesky(hessian))
    is_convex = xp.isfinite(root).all((-2, -1))
    root = xp.where(is_convex[..., None, None], root, identity * sizes[..., None] ** -0.5)
    return root * free[..., None], is_convex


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
        is_last = (size < LAST_STEP) & is_convex | (abs(gradient).max(-1) < 1e-9)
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


def start_from(correlation: Array, order: int) -> Array:
    """From that of neighbouring residuals. It is never 0, which can be a saddle."""
    xp, first = namespace(correlation), finite(correlation)[..., None]
    first = first * xp.arctanh(abs(first).clip(max=0.95)) / abs(first).clip(min=1e-30)
    first = first * (np.arange(order) == 0) + 0.01
    return joined([first.real, first.imag], -1) if xp.iscomplexobj(first) else first
