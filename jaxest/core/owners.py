"""Sums over the rows of each problem, in a batch or in a long table."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxest.core.arrays import conj, namespace


class Owners(NamedTuple):
    """Which problem each row is of: that of its batch axes or, in a table, that of its code."""

    codes: Any = None
    problems: int = 0

    def sums(self, a: Array) -> Array:
        """Over each problem's rows, which are on the last axis but one."""
        if self.codes is None:
            return a.sum(-2)
        if namespace(a, self.codes) is not np:
            return jax.ops.segment_sum(a, self.codes, self.problems)
        from scipy.sparse import csc_array  # slow to import

        entries = np.ones(len(a), a.dtype), self.codes, np.arange(len(a) + 1)
        return (csc_array(entries, (self.problems + 1, len(a))) @ a)[:-1]  # type: ignore[no-any-return]

    def spread(self, a: Array) -> Array:
        """Each problem's vector, at each of its rows."""
        return a[..., None, :] if self.codes is None else a.take(self.codes, 0, mode="clip")

    def cross(self, a: Array, b: Array) -> Array:
        """aᴴb over each problem's rows."""
        return namespace(a).stack(
            [self.sums(conj(a[..., [j]]) * b) for j in range(a.shape[-1])], -2
        )
