"""What the tests of a `Fit` return: named tuples, which also know enough to make their table."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array

from jaxest.inference import tables, tails
from jaxest.inputs.labels import Axis, Names


class _WithTable:
    _status: Any = None
    _dof: Any = None  # of each problem's tests, or None for a known scale
    _names = Names()  # `terms` is () if a last axis of the problems holds several contrasts

    def __init_subclass__(cls) -> None:
        def flatten(self: Any) -> Any:
            return (*self, self._status, self._dof), (cls, self._names)

        def unflatten(rest: Any, arrays: Any) -> Any:
            *members, status, dof = arrays
            return rest[0](*members)._of(status, dof, rest[1].as_seen_with(arrays))

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def _of(self, status: Any, dof: Any, names: Names) -> Self:
        self._status, self._dof, self._names = status, dof, names
        return self

    def _frame(self, columns: dict[str, Any], several: bool, last: str = "") -> Any:
        axes, terms = self._names.axes(columns["pvalue"].shape), None
        if several:
            terms = (axes.pop() or Axis(None))._replace(name=last)
        return tables.to_frame(columns | {"status": self._status}, axes, terms)


class _Contrast(NamedTuple):
    estimate: Array
    stderr: Array
    t: Array
    pvalue: Array


class Contrast(_WithTable, _Contrast):
    """A two-sided test of cᵀβ = 0: on Student's t where the scale was estimated, else the normal.

    Attributes:
        estimate: cᵀβ̂.
        stderr: Its error, which is inf where the contrast is not estimable.
        t: estimate / stderr, or 0 if the estimate is only rounding. Complex |t|² is F(2, 2 dof).
        pvalue: Of that t.

    >>> jaxest.lse(np.ones((4, 1)), np.ones(4), scale=1).contrast([1]).t
    array(2.)
    """

    @property
    def dof(self) -> Array | None:
        """The degrees of freedom of Student's t, or None where the scale is known."""
        return self._dof  # type: ignore[no-any-return]

    def to_frame(self, level: float = 0.95) -> Any:
        """As `Fit.to_frame`, with a row per problem and, if there are several, per contrast.

        >>> jaxest.lse(np.ones((4, 1)), np.ones((3, 4)), scale=1).contrast([1]).to_frame().shape
        (3, 8)
        """
        return self._table(level, "contrast")

    def _table(self, level: float, last: str) -> Any:
        estimate, stderr, t, _ = map(tables.concrete, self)
        dof = None if self._dof is None else np.asarray(self._dof)
        half = (stderr * tails.critical_value(level, dof, stderr)).astype(stderr.dtype)
        is_complex = estimate.dtype.kind == "c"
        # As in `Fit.conf_int`, an estimate that is only rounding has an interval that reaches 0.
        half = np.maximum(
            half * 0.5**0.5 if is_complex else half, np.where(t == 0, abs(estimate), 0)
        )
        half = np.stack([half, half], -1).view(estimate.dtype)[..., 0] if is_complex else half
        columns = self._asdict() | {"lower": estimate - half, "upper": estimate + half}
        return self._frame(columns, self._names.terms == (), last)


class _FTest(NamedTuple):
    statistic: Array
    pvalue: Array
    df_num: Array
    df_denom: Array | None


class FTest(_WithTable, _FTest):
    """A joint test of Cβ = 0. It is NaN where a row of C is not estimable.

    Attributes:
        statistic: F.
        pvalue: Of that F.
        df_num: The rank of C.
        df_denom: None where the scale is known: df_num · statistic then follows χ².

    >>> jaxest.lse(np.eye(2), [3, 4], scale=1).f_test(np.eye(2)).statistic.round(6)
    np.float64(12.5)
    """

    def to_frame(self) -> Any:
        """A pandas table with a row per problem: these members, `status` and `qvalue`.

        `df_denom` is inf there where the scale is known.

        >>> jaxest.lse(np.eye(2), np.ones((3, 2)), scale=1).f_test(np.eye(2)).to_frame().shape
        (3, 6)
        """
        denominator = np.inf if self.df_denom is None else self.df_denom
        return self._frame(self._asdict() | {"df_denom": denominator}, several=False)
