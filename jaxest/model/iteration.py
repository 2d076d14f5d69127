"""Iterate each problem of a batch until it has converged, whatever its neighbours do."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxest.core.arrays import namespace, trailing

FEWEST = 64  # problems, below which leaving some out saves nothing


def until_done[T](
    step: Callable[[T, Any], tuple[T, Array]], state: T, data: Any, done: Array, most: int
) -> tuple[T, Array]:
    """`step(state, data)` gives the next state, and where that is the last.

    `done` and the state have the whole batch's axes. This has no derivatives.
    """
    xp = namespace(done)

    def advance(state: T, done: Array) -> tuple[T, Array]:
        new, is_last = step(state, data)
        return jax.tree.map(
            lambda a, b: xp.where(trailing(done, a), a, b), state, new
        ), done | is_last

    if xp is not np:
        return lax.while_loop(
            lambda carry: ~carry[1].all() & (carry[2] < most),
            lambda carry: (*advance(*carry[:2]), carry[2] + 1),
            (state, done, 0),
        )[:2]
    for taken in range(most):
        if done.all():
            break
        if done.size >= FEWEST and done.mean() > 0.4:
            return _of_the_rest(step, state, data, done, most - taken)
        state, done = advance(state, done)
    return state, done


def _of_the_rest(step: Any, state: Any, data: Any, done: Any, most: int) -> Any:
    def rest(a: np.ndarray) -> np.ndarray:
        if math.prod(a.shape[: done.ndim]) == 1:
            return a.reshape(1, *a.shape[done.ndim :])
        return np.broadcast_to(a, done.shape + a.shape[done.ndim :])[~done]  # type: ignore[no-any-return]

    def joined(whole: np.ndarray, part: np.ndarray) -> np.ndarray:
        whole = whole.copy()
        whole[~done] = part
        return whole

    results = until_done(step, *jax.tree.map(rest, (state, data, done)), most)  # type: ignore[call-arg]
    return jax.tree.map(joined, (state, done), results)
