"""Kinds of robust errors that allow for correlated rows."""

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxest.host.arrays import is_integer


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Cluster:
    """As `robust=`: errors that allow any correlation among the rows that share a label.

    `labels` has one per row, in any form that `groups=` takes. `count` says that they are 0 to
    count − 1, so that they can be traced. Tests have one degree of freedom less than there are
    clusters in use.

    >>> fit = jaxest.lse(np.ones((4, 1)), [0, 0, 2, 2], robust=jaxest.Cluster(list("aabb")))
    >>> fit.stderr.round(6)
    array([1.])
    """

    labels: Any
    count: int | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_static
@dataclass(frozen=True)
class HAC:
    """As `robust=`: Newey and West's errors, for rows that are correlated up to `lags` apart.

    Rows are evenly spaced in time; mark missing ones with `where`.

    >>> jaxest.lse(np.ones((4, 1)), [0, 0, 2, 2], robust=jaxest.HAC(1)).stderr.round(3)
    array([0.559])
    """

    lags: int

    def __post_init__(self) -> None:
        lags = self.lags
        if not is_integer(lags) or lags < 0:
            raise ValueError(f"lags must be an integer of at least 0, not {lags!r}.")
