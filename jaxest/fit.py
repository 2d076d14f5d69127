"""What an estimator returns."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, Int, Real

from jaxest.core.arrays import namespace
from jaxest.covariance import AR
from jaxest.host.arrays import is_dask, is_jax
from jaxest.host.dispatch import run
from jaxest.host.precision import Precise, has_precise, ready_for, rounded
from jaxest.hypotheses import Contrast, FTest
from jaxest.inference import members, moderation, tables, tails
from jaxest.inference.estimate import Estimate
from jaxest.inputs import combinations
from jaxest.inputs.groups import Keys
from jaxest.inputs.labels import Axis, Names, named_pytree
from jaxest.inputs.matching import Matcher
from jaxest.status import EstimationError, Status, count_statuses, describe, has_estimate, reported


@named_pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The estimates of a batch of problems, with their errors. An immutable pytree.

    It holds no y, and X only in the n×n form of `lmmse`. `cov`, and what follows from it, is
    computed when read; under `jit`, members that are not read cost nothing.
    The arrays are NumPy's if all arguments were.

    >>> fit = jaxest.lse([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 2, 5])
    >>> fit.coef, fit.stderr.round(3)
    (array([1.1, 1.1]), array([0.972, 0.52 ]))
    """

    _estimate: Estimate
    _axis: int = dataclasses.field(metadata={"static": True})
    _names: Names = dataclasses.field(metadata={"static": True})

    @property
    def coef(self) -> Inexact[Array, "*batch p"]:
        """The estimate β̂."""
        return rounded(self._estimate.coef)

    @property
    def rss(self) -> Float[Array, "*batch"]:
        """The weighted residual sum of squares rᴴV⁻¹r, with r = y − Xβ̂, without a prior's term."""
        return self._estimate.rss

    @property
    def status(self) -> Int[Array, "*batch"]:
        """A `Status` per problem."""
        return self._estimate.status

    @property
    def groups(self) -> np.ndarray | None:
        """The sorted labels of a long table, one per problem. From several columns, tuples."""
        return None if self._names.groups is None else self._names.groups.values

    @property
    def terms(self) -> tuple[Hashable, ...] | None:
        """The names of X's columns, or None. New rows and contrasts are matched by them."""
        return self._names.terms

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Where `status` is `Status.OK`."""
        return self.status == Status.OK.value

    @property
    def cov(self) -> Inexact[Array, "*batch p p"]:
        """The error covariance E[(β̂ − β)(β̂ − β)ᴴ], with variance inf for what is undetermined."""
        return self._read(members.covariance)

    @property
    def stderr(self) -> Float[Array, "*batch p"]:
        """The root of the diagonal of `cov`."""
        return self._read(members.standard_errors)

    @property
    def mse(self) -> Float[Array, "*batch"]:
        """The mean squared error E‖β̂ − β‖², which is the trace of `cov`."""
        return self._read(members.mean_squared_error)

    @property
    def scale(self) -> Float[Array, "*batch"]:
        """σ² in Σ = σ²V: stated, or estimated, by default as rss / dof. It is NaN if `dof` is 0."""
        return self._read(members.scale)

    @property
    def nobs(self) -> Int[Array, "*batch"]:
        """The number of rows in use."""
        return self._per_problem(self._estimate.nobs)

    @property
    def rank(self) -> Int[Array, "*batch"]:
        """The number of directions that the data, with the prior if there is one, determine."""
        return self._if_solved(self._estimate.rank, 0)

    @property
    def dof(self) -> Real[Array, "*batch"]:
        """nobs − rank, and not less than 0. Under forgetting, a row counts as its discount.

        `moderate` adds to it.
        """
        if (rows := self._estimate.effective_nobs) is None:
            return (self.nobs - self.rank).clip(0)
        return (rows - self.rank.astype(rows.dtype)).clip(0)

    @property
    def cond(self) -> Float[Array, "*batch"]:
        """The condition number of the whitened design with unit columns, to within a factor √p."""
        return self._if_solved(self._estimate.cond, np.nan)

    @property
    def r2(self) -> Float[Array, "*batch"]:
        """From `lse` and `wls`: 1 − rss / tss, with tss taken about the weighted mean of y."""
        if self._estimate.spread is None:
            raise AttributeError("r2 comes from lse and wls. A fit from lmmse has log_evidence.")
        return self._read(members.explained)

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """From `lmmse`: log N(y; Xμ, XPXᴴ + Σ), with unit density along flat directions."""
        if self._estimate.log_evidence is None:
            raise AttributeError("log_evidence needs a prior. Fit with jaxest.lmmse.")
        return self._estimate.log_evidence

    @property
    def noise(self) -> AR:
        """From `noise=AR.estimate(order)`: the process, with `scale` as its innovation variance."""
        if self._estimate.noise is None:
            raise AttributeError("noise is what wls learns from noise=AR.estimate(order).")
        return AR(self._estimate.noise, self.scale)

    def moderate(self) -> "Fit":
        """With a `scale` and `dof` that borrow from the whole batch, as in limma's `eBayes`.

        Each scale moves toward the batch's typical one, as far as the scales resemble each other.

        >>> y = np.random.default_rng(0).normal(size=(1000, 3))
        >>> jaxest.lse(np.ones((3, 1)), y).moderate().scale.std() < 0.2
        np.True_
        """
        if not self._estimate.scale_is_estimated or self._estimate.sandwich is not None:
            raise ValueError(
                "moderate needs a scale that was estimated from squared residuals. It does not go "
                "with a stated scale or noise, lmmse, robust=, loss='huber', or itself."
            )
        return dataclasses.replace(self, _estimate=moderation.moderated(self._estimate))

    def predict(self, X: ArrayLike, *, groups: Any = None) -> Inexact[Array, "*batch m"]:
        """The fitted mean Xβ̂ at new rows `(..., m, p)`. The rows come out on the fit's `axis`.

        With `groups`, X is `(m, p)`, and each row is predicted by the problem with its label. From
        a pooled `tune_prior`, a label that was not seen gets the prior's mean.

        >>> jaxest.lse([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).predict([[1, 10]])
        array([21.])
        """
        return self._at_rows(members.predict, X, groups)

    def predict_var(self, X: ArrayLike, *, groups: Any = None) -> Float[Array, "*batch m"]:
        """The variance x cov xᴴ of `predict`, without the noise; inf where x is not estimable.

        >>> jaxest.lse(np.ones((4, 1)), np.zeros(4), scale=1).predict_var([[1]])
        array([0.25])
        """
        return self._at_rows(members.variances, X, groups)

    def contrast(self, c: Any) -> Contrast:
        """Test cᵀβ = 0, for a vector `(p,)` or for each row of `(..., q, p)`.

        If the fit has `terms`, c may be a name, a mapping such as `{"a": 1, "b": -1}`, or a list
        of those. Terms that it does not name count 0.

        >>> fit = jaxest.lse([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 2, 5])
        >>> fit.contrast([0, 1]).pvalue.round(4)
        np.float64(0.1685)
        """
        rows, labels = combinations.contrasts("c", c, self.coef.shape[-1], self._matcher())
        matrix = rows[None] if rows.ndim == 1 else rows
        tests = self._with_rows(members.contrast, matrix)
        return self._tested(tests, matrix, labels or Axis(None) if rows.ndim > 1 else None)

    def f_test(self, C: Any) -> FTest:
        """Test Cβ = 0 jointly, for C `(..., q, p)`: F = (Cβ̂)ᴴ(C cov Cᴴ)⁺(Cβ̂) / rank C.

        C may be given by name, as to `contrast`.

        >>> fit = jaxest.lse([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 2, 5])
        >>> fit.f_test(np.eye(2)).statistic.round(3)
        np.float64(13.444)
        """
        rows, _ = combinations.contrasts("C", C, self.coef.shape[-1], self._matcher())
        rows = rows[None] if rows.ndim == 1 else rows
        root, rank = self._with_rows(members.joint_statistic, rows)
        count, dof = rank * self._parts, self._joint_dof(rows, rank)
        test = FTest(root**2, tails.pvalue(root, count, dof), count, dof)
        return test._of(self.status, None, Names(problems=tuple(self._names.axes(root.shape))))

    def conf_int(self, level: float = 0.95) -> Inexact[Array, "*batch p 2"]:
        """Lower and upper bounds, coef ∓ t · stderr, on the last axis.

        For complex data, the bounds' real and imaginary parts are intervals for those of β.

        >>> jaxest.lse(np.ones((4, 1)), np.zeros(4), scale=4).conf_int().round(2)
        array([[-1.96,  1.96]])
        """
        dof = self._dof_at(None)
        t = tails.critical_value(level, dof, self.rss)
        return run(
            members.interval,
            (self._estimate, t),
            (self.status.ndim, 0 if dof is None else self.status.ndim),
            work=self._work,
        )

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Inexact[Array, "..."]:
        """From `lmmse`: draws from the posterior N(coef, cov), shaped `(*shape, *batch, p)`.

        >>> import jax
        >>> jaxest.lmmse([[1, 1]], [3], noise=1, prior=1).sample(jax.random.key(0), 5).shape
        (5, 2)
        """
        if self._estimate.log_evidence is None:
            raise AttributeError("sample draws from a posterior. Fit with jaxest.lmmse.")
        if not isinstance(key, jax.Array):
            raise TypeError(
                f"key must be a JAX random key, such as jax.random.key(0), not {key!r}."
            )
        size = (
            *np.atleast_1d(np.array(shape, int)).tolist(),
            *self.status.shape,
            self._estimate.uncertainty.width,
        )
        if is_jax(self) or isinstance(key, jax.core.Tracer):
            normal: Any = jax.random.normal(
                key, size, jax.dtypes.canonicalize_dtype(self.coef.dtype)
            )
        else:
            with jax.enable_x64(True), jax.core.eval_context():
                normal = np.asarray(jax.random.normal(key, size, self.coef.dtype))
        return run(
            members.draws,
            (self._estimate, normal),
            (self.status.ndim, len(size) - 1),
            traced=True,
        )

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas table with a row per problem and term, indexed by their labels.

        Its columns are `estimate`, `stderr`, `t`, `pvalue`, the interval's `lower` and `upper` at
        that `level`, `status`, and `qvalue`: Benjamini and Hochberg's adjustment of each term's
        p-values, over the problems that have one.

        >>> fit = jaxest.lse({"one": 1, "x": [0, 1, 2, 3]}, [1, 3, 2, 5])
        >>> fit.to_frame().loc["x", "pvalue"].round(4)
        np.float64(0.1685)
        """
        return (self.compute() if is_dask(self.coef) else self)._each_term()._table(level, "term")

    def raise_if_failed(self) -> None:
        """Raise `EstimationError`, with the counts by status, unless every problem is OK."""
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError(
                "raise_if_failed needs values, which jit, vmap and grad hide. "
                "Return the fit and call it outside, or mask with fit.ok."
            )
        if message := describe(np.asarray(self.status)):
            raise EstimationError(message)

    def compute(self, **keywords: Any) -> "Fit":
        """For Dask-backed input: the same fit with NumPy arrays. Keywords go to `dask.compute`."""
        import dask

        leaves, tree = jax.tree.flatten(self)
        return reported(jax.tree.unflatten(tree, dask.compute(*leaves, **keywords)))

    def __repr__(self) -> str:
        if not isinstance(self.status, np.ndarray | jax.Array) or isinstance(
            self.coef, jax.core.Tracer
        ):
            return f"Fit(coef={self.coef!r})"
        if self.status.ndim == 0:
            coef = np.array2string(np.asarray(self.coef), precision=4, threshold=8, separator=", ")
            rest = f"nobs={self.nobs}, status={Status(int(self.status)).name}"
            if self.terms is None:
                return f"Fit(coef={coef}, {rest})"
            tests = self._each_term()
            table = tables.as_text(tests._fields, self.terms, np.transpose(tests), len(self.terms))
            return f"Fit({rest})\n{table}"
        counts = count_statuses(np.asarray(self.status))
        summary = "".join(f", {member.name}={count}" for member, count in counts.items())
        batch, p = self.status.shape, self.coef.shape[-1]
        title = f"Fit(batch={batch}, p={p}, {self.coef.dtype}{summary})"
        if self.terms is None or not self.status.size:
            return title
        places = np.unravel_index(np.arange(min(self.status.size, tables.SHOWN)), batch)
        labels = [
            place if axis is None or axis.labels is None else [axis.labels[i] for i in place]
            for axis, place in zip(self._names.axes(batch), places, strict=True)
        ]
        rows = [" ".join(map(str, own)) for own in zip(*labels, strict=True)]
        first = np.asarray(self.coef[places])
        return f"{title}\n{tables.as_text(self.terms, rows, first, self.status.size)}"

    def _per_problem(self, value: Any) -> Any:
        return namespace(value).broadcast_to(value, self.status.shape).copy()

    def _if_solved(self, value: Any, otherwise: float) -> Any:
        """A member of a design, which a failed problem may share with others."""
        return namespace(value).where(has_estimate(self.status), value, otherwise)

    def _read(self, member: Callable[[Estimate], Array]) -> Any:
        """Compute a member, once. A traced value is not kept: it would outlive its trace."""
        value = self.__dict__.get(member.__name__)
        if value is None:
            work = self.coef.shape[-1] ** 2 if member is members.covariance else 0
            value = run(member, (self._estimate,), self.status.ndim, work=work + self._work)
            if not isinstance(value, jax.core.Tracer):
                self.__dict__[member.__name__] = value
        return value

    @property
    def _work(self) -> int:
        """Per problem."""
        return -(-self._estimate.uncertainty.work // max(self.status.size, 1))

    @property
    def _parts(self) -> int:
        return 2 if self.coef.dtype.kind == "c" else 1

    def _dof_at(self, rows: Any) -> Any:
        """Of the test of each row, or of each term, on a last axis. None for a known scale."""
        if (dof := self._estimate.test_dof) is not None:
            return self._parts * self._per_problem(dof)[..., None]
        return self._parts * self.dof[..., None] if self._estimate.scale_is_estimated else None

    def _joint_dof(self, rows: Any, rank: Any) -> Any:
        return None if (dof := self._dof_at(rows)) is None else dof[..., 0]

    def _matcher(self) -> Matcher:
        return Matcher(self._names, self.status.shape, "the fit")

    def _each_term(self) -> Contrast:
        tests = run(members.contrast, (self._estimate,), self.status.ndim, work=self._work)
        return self._tested(tests, None, Axis(self.terms))

    def _tested(self, tests: Any, rows: Any, last: Axis | None) -> Contrast:
        """From the estimates, errors and t of the contrasts on the `last` axis, or of only one."""
        dof = self._dof_at(rows)
        arrays: Any = (
            *tests,
            tails.pvalue(abs(tests[2]), self._parts, dof),
            self.status[..., None],
            dof,
        )
        axes = self._names.axes(tests[0].shape[:-1])
        if last is None:
            arrays, names = jax.tree.map(lambda x: x[..., 0], arrays), Names(None, None, (*axes,))
        else:
            names = Names((), None, (*axes, last))
        return Contrast(*arrays[:4])._of(arrays[4], arrays[5], names)

    def _floating(self, rows: Any) -> Any:
        if isinstance(rows, np.ndarray) and has_precise(self._estimate):
            return Precise.of(rows)
        return rows.astype(np.finfo(self.coef.dtype).dtype) if rows.dtype.kind in "biu" else rows

    def _with_rows(self, function: Callable[[Estimate, Array], Any], rows: Any) -> Any:
        rows = self._floating(rows)
        try:
            np.broadcast_shapes(rows.shape[:-2], self.status.shape)
        except ValueError:
            raise ValueError(
                f"The rows' batch axes, {rows.shape[:-2]}, do not broadcast with the fit's, "
                f"{self.status.shape}."
            ) from None
        work = rows.shape[-2]
        work = work if function is members.predict else work * rows.shape[-1] + self._work
        return run(
            function,
            (ready_for(rows, self._estimate), rows),
            (self.status.ndim, rows.ndim - 2),
            work=work,
        )

    def _at_rows(
        self, function: Callable[[Estimate, Array], Array], X: ArrayLike, groups: Any
    ) -> Any:
        rows = combinations.new_rows(X, self.coef.shape[-1], match := self._matcher())
        if groups is None:
            values = self._with_rows(function, rows)
        elif self._names.groups is None or rows.ndim != 2:
            raise ValueError(
                "groups= needs a fit with one problem per group, and X of shape (m, p)."
            )
        else:
            rows, index = (
                self._floating(rows),
                Keys.of(groups, len(rows), match).find(
                    self._names.groups, self._estimate.unseen is None
                ),
            )
            operands = ready_for((rows, index), self._estimate), rows, index
            values = run(members.by_group, operands, 0, function)
        return namespace(values).moveaxis(values, -1, max(self._axis, -values.ndim))
