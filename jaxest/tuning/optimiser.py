"""L-BFGS for NumPy and JAX arrays alike, in rounds that the caller checks and restarts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core import linalg
from jaxest.core.arrays import finite, joined, namespace, repeat

ROUNDS = 25
GRADIENT = 1e-8  # on an objective of order 1 per problem
MEMORY = 20  # steps
Objective = Callable[[Array], tuple[Array, Array]]  # the value and the gradient


class Round(NamedTuple):
    """Where a round starts, as its caller finds it."""

    point: Any
    value: Any  # of the state that the round was given
    done: Any
    context: Any
    gradient: Any = None  # at the point. None or NaN makes the descent evaluate it.


def search(
    begin: Callable[[Any, Array], Round],
    objective: Callable[[Any], Objective],
    end: Callable[[Array, Any], Any],
    state: Any,
    patience: int,
    max_steps: int,
) -> tuple[Round, Array]:
    """Alternate `begin(state, last value)` and descents, whose `end` is the next state.

    Each descent may take `patience` steps more than the one before, on the `objective` of its
    round's context. Returns the last `Round` and the steps taken.
    """
    xp = namespace(*jax.tree.leaves(state))

    def one_round(carry: Any) -> Any:
        state, last, rounds, steps, _ = carry
        start = begin(state, last.value)
        stop = start.done | ~xp.isfinite(start.value) | (rounds >= ROUNDS) | (steps >= max_steps)
        if xp is np and stop:
            return state, start, rounds, steps, stop
        allowed = xp.where(stop, -1, xp.minimum(patience * (rounds + 1), max_steps - steps))
        point, taken = _descend(objective(start.context), start, allowed)
        return end(point, start.context), start, rounds + 1, steps + taken, stop

    before = Round(None, None, None, None)
    if xp is not np:
        before = jax.tree.map(xp.zeros_like, jax.eval_shape(begin, state, xp.zeros(())))
    initial = state, before._replace(value=xp.array(np.inf, float)), 0, 0, xp.array(False)
    _, last, _, steps, _ = repeat(lambda carry: ~carry[-1], one_round, initial, xp)
    return last, xp.asarray(steps)


class _Descent(NamedTuple):
    point: Array
    value: Array
    gradient: Array
    move: Array  # the next to try
    moves: Array  # the last ones, and the `changes` of the gradient, scaled to products of 1
    changes: Array
    reach: Array  # the inverse curvature in the directions that those do not show
    steps: Array


def _descend(objective: Objective, given: Round, allowed: Array) -> tuple[Array, Array]:
    """A step is one evaluation. The first, at the start, is not counted."""
    xp, start = namespace(given.point), given.point

    def unfinished(at: _Descent) -> Array:
        moving = abs(at.move).max() > 1e-14 * abs(at.point).max()
        return (at.steps < allowed) & (
            (at.steps < 0) | moving & (abs(at.gradient).max() > GRADIENT)
        )

    def step(at: _Descent) -> _Descent:
        value, gradient = objective((at.point + at.move).reshape(start.shape))
        gradient, expected, rise = gradient.ravel(), at.gradient @ at.move, value - at.value
        # Near the optimum, the value's rounding hides a fall that the slope still shows.
        hidden = (rise < 1e-11 * (1 + abs(value))) & (gradient @ at.move < -0.8 * expected)
        accepted = ((rise <= 1e-4 * expected) | hidden) & xp.isfinite(value + gradient.sum())
        shorter = xp.clip(xp.nan_to_num(expected / (2 * (expected - rise))), 0.1, 0.5) * at.move
        moved = _moved(at, value, gradient)
        after = jax.tree.map(
            lambda a, b: xp.where(accepted, a, b), moved, at._replace(move=shorter)
        )
        return after._replace(steps=at.steps + 1)  # type: ignore[no-any-return]

    zeros, history = xp.zeros(start.size), xp.zeros((min(MEMORY, 2 * start.size + 2), start.size))
    value, reach, steps = xp.array(np.inf, float), xp.array(0.3, float), xp.array(-1, int)
    first = _Descent(start.ravel(), value, zeros, zeros, history, history, reach, steps)
    if xp is np and given.gradient is not None and np.isfinite(given.gradient).all():
        first = _moved(first, given.value, given.gradient.ravel())._replace(steps=steps + 1)
    last = repeat(unfinished, step, first, xp)
    return last.point.reshape(start.shape), xp.maximum(last.steps, 0)


def _moved(at: _Descent, value: Array, gradient: Array) -> _Descent:
    """After an accepted move. This is the compact form of Byrd, Nocedal and Schnabel."""
    xp, point, change = namespace(gradient), at.point + at.move, gradient - at.gradient
    curvature = at.move @ change
    curved = curvature > 1e-10 * xp.sqrt((at.move @ at.move) * (change @ change))
    S, Y = (
        xp.where(curved, joined([old[1:], new[None] / xp.sqrt(curvature)], -2), 0)
        for old, new in ((at.moves, at.move), (at.changes, change))
    )
    reach = xp.where(curved, curvature / (change @ change), at.reach * xp.where(at.steps < 0, 1, 4))
    inverse = linalg.upper_inverse(xp.triu(S @ Y.T, 1) + xp.eye(len(S)))
    weights = inverse @ (S @ gradient)
    rest = gradient - weights @ Y
    move = -(reach * rest + ((weights - reach * (Y @ rest)) @ inverse) @ S)
    # A leap could land on a plateau, such as that of a logarithm of a variance near zero.
    move = move / xp.maximum(1, abs(move).max() / (2 + abs(point).max()))
    return _Descent(point, value, gradient, move, S, Y, reach, at.steps)


def spread_of(hessian: Array) -> Array:
    """V with VVᵀ the inverse of the Hessian at an optimum, in the directions where it curves."""
    xp, hessian = namespace(hessian), finite(hessian)
    sizes = abs(hessian.diagonal()) ** 0.5
    sizes = xp.where(sizes > 1e-7 * sizes.max(), sizes, np.inf)
    values, vectors = linalg.eigh((hessian + hessian.T) / 2 / sizes / sizes[:, None])
    spread = xp.where(values > 1e-8 * values.max(), vectors / xp.sqrt(values), 0) / sizes[:, None]
    return finite(spread)
