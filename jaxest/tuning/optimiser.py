"""L-BFGS, in rounds that the caller checks and restarts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

ROUNDS = 25
GRADIENT = 1e-8  # on an objective of order 1 per problem


class Round(NamedTuple):
    """Where a round starts, as its caller finds it."""

    point: Array
    value: Array  # of the state that the round was given
    done: Array
    context: Any  # whatever the objective needs in this round


def search(
    begin: Callable[[Any, Array], Round],
    objective: Callable[[Array, Any], Array],
    end: Callable[[Array, Any], Any],
    state: Any,
    patience: int,
    max_steps: int,
) -> tuple[Round, Array]:
    """Alternate `begin(state, last value)` and descents, whose `end` is the next state.

    Each descent may take `patience` steps more than the one before. Returns the last `Round` and
    the steps taken.
    """

    def one_round(carry: Any) -> Any:
        state, last, rounds, steps, _ = carry
        start = begin(state, last.value)
        stop = start.done | ~jnp.isfinite(start.value) | (rounds >= ROUNDS) | (steps >= max_steps)
        allowed = jnp.where(stop, 0, jnp.minimum(patience * (rounds + 1), max_steps - steps))
        point, taken = _descend(lambda x: objective(x, start.context), start.point, allowed)
        return end(point, start.context), start, rounds + 1, steps + taken, stop

    before = jax.tree.map(jnp.zeros_like, jax.eval_shape(begin, state, jnp.zeros(())))
    initial = state, before._replace(value=jnp.array(jnp.inf, float)), 0, 0, False
    _, last, _, steps, _ = lax.while_loop(lambda carry: ~carry[-1], one_round, initial)
    return last, jnp.asarray(steps)


def _descend(
    objective: Callable[[Array], Array], start: Array, allowed: Array
) -> tuple[Array, Array]:
    import optax  # slow to import, and needed only here

    optimiser = optax.lbfgs(memory_size=min(20, 2 * start.size + 2))

    def unfinished(carry: Any) -> Array:
        _, _, gradient, _, steps, moving = carry
        return (steps < allowed) & moving & (abs(gradient).max() > GRADIENT)

    def step(carry: Any) -> Any:
        point, value, gradient, state, steps, _ = carry
        update, state = optimiser.update(
            gradient, state, point, value=value, grad=gradient, value_fn=objective
        )
        new_value, new_gradient = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
        # Near the optimum, rounding can raise the value of a step that still shrinks the gradient.
        accepted = (new_value <= value + 1e-11 * (1 + abs(value))) & jnp.isfinite(
            new_gradient
        ).all()
        moving = accepted & (abs(update).max() > 1e-14 * abs(point).max())
        return (
            jnp.where(accepted, point + update, point),
            new_value,
            new_gradient,
            state,
            steps + 1,
            moving,
        )

    initial = start, *jax.value_and_grad(objective)(start), optimiser.init(start), 0, True
    point, *_, steps, _ = lax.while_loop(unfinished, step, initial)
    return point, jnp.asarray(steps)
