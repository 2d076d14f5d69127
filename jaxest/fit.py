"""What an estimator returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, Int

from jaxest import failures
from jaxest.host.arrays import as_array, is_jax
from jaxest.host.dispatch import run
from jaxest.kernels.dense import finite, hermitian
from jaxest.kernels.product import matmul, matvec
from jaxest.kernels.sums import trailing
from jaxest.kernels.types import Status, has_estimate
from jaxest.uncertainty import Uncertainty


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The estimates of a batch of problems, with their errors. An immutable pytree.

    It holds neither X nor y. `cov`, and what follows from it, is computed when read; under `jit`,
    members that are not read cost nothing. The arrays are NumPy's if all arguments were.

    >>> fit = jaxest.lse([[1, 0], [1, 1], [1, 2], [1, 3]], [1, 3, 2, 5])
    >>> fit.coef, fit.stderr.round(3)
    (array([1.1, 1.1]), array([0.972, 0.52 ]))
    """

    coef: Inexact[Array, "*batch p"]
    """The estimate β̂."""
    rss: Float[Array, "*batch"]
    """The weighted residual sum of squares rᴴV⁻¹r, with r = y − Xβ̂, and without a prior's term."""
    status: Int[Array, "*batch"]
    """A `Status` per problem."""
    # The covariance is scale · variance · uncertainty. None stands for 1.
    _uncertainty: Uncertainty
    _variance: Array | None
    _scale: Array | None
    _residual_norm: Array | None  # at unit variance; set where the scale is estimated from it
    _nobs: Array
    _rank: Array
    _cond: Array
    _r2: Array | None
    _log_evidence: Array | None
    _axis: int = dataclasses.field(metadata={"static": True})

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Where `status` is `Status.OK`."""
        return self.status == Status.OK.value

    @property
    def cov(self) -> Inexact[Array, "*batch p p"]:
        """The error covariance E[(β̂ − β)(β̂ − β)ᴴ]. An undetermined coefficient's variance is inf."""
        return self._read(covariance)

    @property
    def stderr(self) -> Float[Array, "*batch p"]:
        """The root of the diagonal of `cov`."""
        return self._read(standard_errors)

    @property
    def mse(self) -> Float[Array, "*batch"]:
        """The mean squared error E‖β̂ − β‖², which is the trace of `cov`."""
        return self._read(mean_squared_error)

    @property
    def scale(self) -> Float[Array, "*batch"]:
        """σ² in Σ = σ²V: as stated, or estimated as rss / dof, which is NaN if `dof` is 0."""
        return self._read(_scale)

    @property
    def nobs(self) -> Int[Array, "*batch"]:
        """The number of rows in use."""
        return self._per_problem(self._nobs)

    @property
    def rank(self) -> Int[Array, "*batch"]:
        """The number of directions that the data, with the prior if there is one, determine."""
        return self._per_problem(self._rank)

    @property
    def dof(self) -> Int[Array, "*batch"]:
        """nobs − rank, and not less than 0."""
        return (self.nobs - self.rank).clip(0)

    @property
    def cond(self) -> Float[Array, "*batch"]:
        """An estimate, within √p, of the condition number of the whitened design with unit columns."""
        return self._per_problem(self._cond)

    @property
    def r2(self) -> Float[Array, "*batch"]:
        """From `lse` and `wls`: 1 − rss / tss, with tss taken about the weighted mean of y."""
        if self._r2 is None:
            raise AttributeError("r2 comes from lse and wls. A fit from lmmse has log_evidence.")
        return self._r2

    @property
    def log_evidence(self) -> Float[Array, "*batch"]:
        """From `lmmse`: log N(y; Xμ, XPXᴴ + Σ). Flat directions are integrated against unit density."""
        if self._log_evidence is None:
            raise AttributeError("log_evidence needs a prior. Fit with jaxest.lmmse.")
        return self._log_evidence

    def predict(self, X: ArrayLike) -> Inexact[Array, "*batch m"]:
        """The fitted mean Xβ̂ at new rows `(..., m, p)`. The rows come out on the fit's `axis`.

        >>> jaxest.lse([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).predict([[1, 10]])
        array([21.])
        """
        return self._at_rows(_predict, X)

    def predict_var(self, X: ArrayLike) -> Float[Array, "*batch m"]:
        """The variance x cov xᴴ of `predict`, without the noise; inf where x is not estimable.

        >>> jaxest.lse(np.ones((4, 1)), np.zeros(4), scale=1).predict_var([[1]])
        array([0.25])
        """
        return self._at_rows(variances, X)

    def raise_if_failed(self) -> None:
        """Raise `EstimationError`, with the counts by status, unless every problem is OK."""
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError(
                "raise_if_failed needs values, which jit, vmap and grad hide. "
                "Return the fit and call it outside, or mask with fit.ok."
            )
        if message := failures.describe(np.asarray(self.status)):
            raise failures.EstimationError(message)

    def __repr__(self) -> str:
        if not isinstance(self.status, np.ndarray | jax.Array) or isinstance(
            self.coef, jax.core.Tracer
        ):
            return f"Fit(coef={self.coef!r})"
        if self.status.ndim == 0:
            coef = np.array2string(np.asarray(self.coef), precision=4, threshold=8, separator=", ")
            return f"Fit(coef={coef}, nobs={self.nobs}, status={Status(int(self.status)).name})"
        counts = failures.count_statuses(np.asarray(self.status))
        summary = "".join(f", {member.name}={count}" for member, count in counts.items())
        return (
            f"Fit(batch={self.status.shape}, p={self.coef.shape[-1]}, {self.coef.dtype}{summary})"
        )

    def _per_problem(self, value: Any) -> Any:
        return (jnp if is_jax(value) else np).broadcast_to(value, self.status.shape)

    def _read(self, member: Callable[["Fit"], Array]) -> Any:
        """Compute a member, once. A traced value is not kept: it would outlive its trace."""
        value = self.__dict__.get(member.__name__)
        if value is None:
            work = self.coef.shape[-1] ** 2 if member is covariance else 0
            value = run(member, (self,), self.status.ndim, work=work)
            if not isinstance(value, jax.core.Tracer):
                self.__dict__[member.__name__] = value
        return value

    def _combinations(self, name: str, rows: ArrayLike) -> Any:
        """`rows`, checked to be (..., m, p) and to broadcast with the problems."""
        array, p = as_array(name, rows), self.coef.shape[-1]
        if array.ndim < 2 or array.shape[-1] != p:
            raise ValueError(
                f"{name} must have shape (..., m, {p}), with the fit's {p} columns, but it has shape "
                f"{array.shape}. For a single row, pass {name}[None]."
            )
        try:
            np.broadcast_shapes(array.shape[:-2], self.status.shape)
        except ValueError:
            raise ValueError(
                f"The batch axes of {name}, {array.shape[:-2]}, do not broadcast with the fit's, "
                f"{self.status.shape}."
            ) from None
        if isinstance(array, jax.Array):
            return array
        if isinstance(rows, np.ma.MaskedArray):
            array = np.where(rows.mask, np.nan, array)
        narrow = array.dtype.kind in "biu" and not is_jax(self)
        return array.astype(
            np.result_type(array, self.coef.dtype)
            if not narrow
            else np.result_type(array, np.float32),
            copy=False,
        )

    def _at_rows(self, function: Callable[["Fit", Array], Array], X: ArrayLike) -> Any:
        rows = self._combinations("X", X)
        work = rows.shape[-2] * (1 if function is _predict else rows.shape[-1])
        values = run(function, (self, rows), (self.status.ndim, rows.ndim - 2), work=work)
        return (jnp if is_jax(values) else np).moveaxis(values, -1, max(self._axis, -values.ndim))


# The members below compute on finite stand-ins and put NaN in last. Otherwise a failed problem
# would leak NaN into the gradient of whatever it shares with the others.


def _or_nan(value: Array, valid: Array) -> Array:
    return jnp.where(trailing(valid, value), value, jnp.nan)


def _scale(fit: Fit) -> Array:
    live = has_estimate(fit.status)
    if fit._residual_norm is None:
        return _or_nan(jnp.ones_like(fit.rss) * (1 if fit._scale is None else fit._scale), live)
    return _or_nan(
        finite(fit.rss) / jnp.maximum(fit.dof, 1) + jnp.where(jnp.isinf(fit.rss), jnp.inf, 0),
        live & (fit.dof > 0),
    )


def noise_level(fit: Fit) -> tuple[Array, Array]:
    """The standard deviation that multiplies the uncertainty, and where it is known."""
    known = has_estimate(fit.status)
    if fit._residual_norm is not None:
        known &= fit.dof > 0
        dof = jnp.maximum(fit.dof, 1).astype(fit.rss.dtype)
        return jnp.where(known, fit._residual_norm, 1) / jnp.sqrt(dof), known
    level = jnp.ones_like(fit.rss)
    for variance in (fit._scale, fit._variance):
        if variance is not None:
            level *= jnp.where(
                variance == 0, 0, jnp.sqrt(jnp.where(known & (variance > 0), variance, 1))
            )
    return level, known


def _mark(fit: Fit, rows: Array | None, value: Array, known: Array) -> Array:
    undetermined = fit._uncertainty.undetermined(rows) & has_estimate(fit.status)[..., None]
    return jnp.where(undetermined, jnp.inf, _or_nan(value, known))


def _finite_rows(fit: Fit, rows: Array | None) -> tuple[Array | None, Array | bool]:
    if rows is None:
        return None, True
    return finite(rows).astype(jnp.result_type(rows, fit.coef)), jnp.isfinite(rows).all(-1)


def standard_errors(fit: Fit, rows: Array | None = None) -> Array:
    (level, known), (rows, valid) = noise_level(fit), _finite_rows(fit, rows)
    value = level[..., None] * fit._uncertainty.sd(rows)
    return _mark(fit, rows, value, known[..., None] & valid)


def variances(fit: Fit, rows: Array | None = None) -> Array:
    (level, known), (rows, valid) = noise_level(fit), _finite_rows(fit, rows)
    value = (level[..., None] * fit._uncertainty.sizes(rows)) ** 2
    if (drift := fit._uncertainty.drift(rows, diagonal=True)) is not None:
        value += level[..., None] * (level[..., None] * drift)
    return _mark(fit, rows, value, known[..., None] & valid)


def mean_squared_error(fit: Fit) -> Array:
    return variances(fit).sum(-1)


def covariance(fit: Fit) -> Array:
    level, known = noise_level(fit)
    level = level[..., None, None]
    root = level * fit._uncertainty.root(None)
    value = matmul(root, hermitian(root))
    if (drift := fit._uncertainty.drift(None, diagonal=False)) is not None:
        value += level * (level * drift)
    value = _or_nan(value / 2 + hermitian(value) / 2, known)
    undetermined = fit._uncertainty.undetermined(None) & has_estimate(fit.status)[..., None]
    return jnp.where(undetermined[..., None] & jnp.eye(value.shape[-1], dtype=bool), jnp.inf, value)


def _predict(fit: Fit, rows: Array) -> Array:
    clean, valid = _finite_rows(fit, rows)
    assert clean is not None
    return _or_nan(matvec(clean, finite(fit.coef)), has_estimate(fit.status)[..., None] & valid)
