"""Some problems of a batch, whose rows are read only where they are used."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxest.core.batches import take
from jaxest.core.types import Rows

T = TypeVar("T")


class Selection(NamedTuple):
    """The arguments of `batches.take`. Rows handed to a branch or a loop would be copied first."""

    whole: Rows
    batch: tuple[int, ...]
    problems: Array
    size: int | None = None

    def rows(self) -> Rows:
        return take(self.whole, self.batch, self.problems, self.size)

    def stretches(self, limit: int, multiple: int = 1) -> tuple[int, Callable[[Array], Rows]]:
        """How many equal stretches of about `limit` rows there are, and a way to read each."""
        n, axis = self.whole.y.shape[-1], len(self.batch)
        steps = max(-(-n // limit), 2 if n % multiple else 1)
        length = -(-n // (steps * multiple)) * multiple

        def read(step: Array) -> Rows:
            if steps == 1:
                return self.rows()
            start = jnp.minimum(step * length, n - length)
            part = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, length, axis),
                self.whole._replace(status=None),
            )
            part = self._replace(whole=part).rows()
            if n == steps * length:
                return part
            fresh = start + jnp.arange(length)[None] >= step * length  # the last one overlaps
            return part._replace(mask=fresh if part.mask is None else fresh & part.mask)

        return steps, read

    def summed(self, function: Callable[[Rows], T], limit: int, multiple: int = 1) -> T:
        """`function` summed over the stretches, so that a tall problem is never copied whole."""
        steps, read = self.stretches(limit, multiple)
        if steps == 1:
            return function(self.rows())
        term = jax.jit(lambda step: function(read(step)), inline=True)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.zeros((), int)))
        add = functools.partial(jax.tree.map, jnp.add)
        return lax.fori_loop(0, steps, lambda step, sums: add(sums, term(step.astype(int))), zeros)
