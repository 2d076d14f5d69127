"""Covariances of the noise and of the prior.

Each is a pytree, and its arrays may have leading batch axes that broadcast with the problems'.
Each knows how to act as noise, as a prior, and between two matrices. Those methods see arrays that
are checked, floating, and aligned on their batch axes.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey, register_pytree_with_keys

from jaxest.core import autoregression
from jaxest.core.arrays import finite, hermitian, hermitian_part, namespace
from jaxest.core.product import matmul
from jaxest.core.roots import semidefinite_status, whitening
from jaxest.core.types import Rows
from jaxest.covariance import noise, prior
from jaxest.host.arrays import is_integer

MOST_LAGS = 20  # the highest order to estimate. A step of the search takes about order² fits.


class Covariance:
    """The base of the covariance types.

    >>> isinstance(jaxest.Isotropic(1.0), jaxest.Covariance)
    True
    """

    core_axes: ClassVar[dict[str, int]]
    """The number of axes of each array that are not batch axes."""

    def __init_subclass__(cls) -> None:
        # JAX takes registered dataclasses with like fields for one tree structure, so that `jit`
        # would run a `Precision` through the code that it compiled for a `Dense`.
        register_pytree_with_keys(
            cls,
            lambda self: (
                [(GetAttrKey(name), getattr(self, name)) for name in cls.core_axes],
                cls.__name__,
            ),
            lambda _, arrays: cls(*arrays),
        )

    def __add__(self, other: "Covariance") -> "LowRank":
        """A `Diagonal` or `Isotropic` and a `Factor`, in either order."""
        own, factor = (other, self) if isinstance(self, Factor) else (self, other)
        if not isinstance(own, Isotropic | Diagonal) or not isinstance(factor, Factor):
            raise TypeError(
                f"{type(self).__name__} + {type(other).__name__} is not supported. Add a Diagonal "
                "or Isotropic to a Factor, or add the matrices and pass Dense."
            )
        return (LowRank if isinstance(own, Diagonal) else IsotropicLowRank)(own.var, factor.L)

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        """Rows with this noise, as uncorrelated ones."""
        raise NotImplementedError

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        raise NotImplementedError

    def _as_root(self, p: int, dtype: np.dtype) -> tuple[prior.Root, Array]:
        """As a prior on more coefficients than rows, with its status."""
        own, status, _ = self._as_prior(p, dtype)
        return prior.Root.of(own), status

    def _after(self, H: Array) -> tuple[Array, Array]:
        """HΣ, and the status of Σ, which may be singular here but must be finite."""
        raise NotImplementedError

    def _between(self, H: Array) -> tuple[Array, Array]:
        """HΣHᴴ, likewise."""
        product, status = self._after(H)
        return matmul(product, hermitian(H)), status


def _cast(array: Any, dtype: np.dtype) -> Any:
    return array.astype(dtype, copy=False)


def _real(array: Any, dtype: np.dtype) -> Any:
    return _cast(array, np.finfo(dtype).dtype)


def _gram(root: Array) -> Array:
    return matmul(root, hermitian(root))


@dataclass(frozen=True, eq=False)
class Isotropic(Covariance):
    """var · I, with `var` shaped `(...)`. A scalar given as a covariance means this.

    >>> jaxest.error_cov(np.eye(2), noise=jaxest.Isotropic(4.0))
    array([[4., 0.],
           [0., 4.]])
    """

    var: Any
    core_axes = {"var": 0}

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        return noise.Whitened(rows, _real(self.var, rows.dtype))

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_variances(_real(self.var, dtype)[..., None].repeat(p, -1))

    def _after(self, H: Array) -> tuple[Array, Array]:
        return Diagonal(self.var[..., None])._after(H)


@dataclass(frozen=True, eq=False)
class Diagonal(Covariance):
    """diag(var), with `var` shaped `(..., m)`.

    In a prior, 0 is a coefficient that is known and `inf` is one with no prior. In the noise,
    `inf` excludes a row.

    >>> jaxest.wls(np.ones((2, 1)), [0, 5], noise=jaxest.Diagonal([1, 4])).coef
    array([1.])
    """

    var: Any
    core_axes = {"var": 1}

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        return noise.by_variances(rows, _real(self.var, rows.dtype))

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_variances(_real(self.var, dtype))

    def _after(self, H: Array) -> tuple[Array, Array]:
        var = _real(self.var, H.dtype)
        return H * finite(var)[..., None, :], noise.variance_status(var, var >= 0).max(-1)

    def _between(self, H: Array) -> tuple[Array, Array]:
        xp = namespace(H)  # an excluded row's variance is free
        var = xp.where((H != 0).any(-2) | xp.isfinite(self.var), self.var, 0)
        return Covariance._between(Diagonal(var), H)


@dataclass(frozen=True, eq=False)
class Dense(Covariance):
    """The Hermitian part of `matrix`, shaped `(..., m, m)`.

    Noise must be positive definite. A prior may be singular, and `inf` on its diagonal marks a
    coefficient with no prior.

    >>> jaxest.mse(np.ones((2, 1)), noise=jaxest.Dense([[1, 0.5], [0.5, 1]])).round(3)
    np.float64(0.75)
    """

    matrix: Any
    core_axes = {"matrix": 2}

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        return noise.by_matrix(rows, self.matrix)

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_matrix(self.matrix, dtype)

    def _after(self, H: Array) -> tuple[Array, Array]:
        matrix = _cast(hermitian_part(finite(self.matrix)), H.dtype)
        return matmul(H, matrix), semidefinite_status(self.matrix)


@dataclass(frozen=True, eq=False)
class Factor(Covariance):
    """LLᴴ, with `L` shaped `(..., m, k)`. It need not be square or triangular.

    >>> jaxest.lmmse(np.eye(2), [3, 0], noise=1, prior=jaxest.Factor([[1], [1]])).coef
    array([1., 1.])
    """

    L: Any
    core_axes = {"L": 2}

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        return noise.by_factor(rows, self.L)

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_factor(_cast(self.L, dtype))

    def _as_root(self, p: int, dtype: np.dtype) -> tuple[prior.Root, Array]:
        return prior.factor_as_root(_cast(self.L, dtype))

    def _after(self, H: Array) -> tuple[Array, Array]:
        root, status = self._as_root(H.shape[-1], H.dtype)
        return matmul(matmul(H, root.L), hermitian(root.L)), status

    def _between(self, H: Array) -> tuple[Array, Array]:
        root, status = self._as_root(H.shape[-1], H.dtype)
        return _gram(matmul(H, root.L)), status


@dataclass(frozen=True, eq=False)
class LowRank(Covariance):
    """diag(var) + LLᴴ: what `Diagonal(var) + Factor(L)` or `Isotropic(var) + Factor(L)` gives.

    As noise, it takes time and memory that are linear in the number of rows.

    >>> common = jaxest.Isotropic(1.0) + jaxest.Factor(np.ones((4, 1)))
    >>> jaxest.mse(np.ones((4, 1)), noise=common).round(6)
    np.float64(1.25)
    """

    var: Any
    L: Any
    core_axes = {"var": 1, "L": 2}

    @property
    def _diagonal(self) -> Any:
        return self.var

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        own = noise.by_variances(rows, _real(self._diagonal, rows.dtype)).rows
        return noise.by_low_rank(own, _cast(self.L, rows.dtype))

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_sum(_real(self._diagonal, dtype), _cast(self.L, dtype))

    def _after(self, H: Array) -> tuple[Array, Array]:
        (a, first), (b, second) = Diagonal(self._diagonal)._after(H), Factor(self.L)._after(H)
        return a + b, namespace(H).maximum(first, second)

    def _between(self, H: Array) -> tuple[Array, Array]:
        (a, first), (b, second) = Diagonal(self._diagonal)._between(H), Factor(self.L)._between(H)
        return a + b, namespace(H).maximum(first, second)


@dataclass(frozen=True, eq=False)
class IsotropicLowRank(LowRank):
    core_axes = {"var": 0, "L": 2}

    @property
    def _diagonal(self) -> Any:
        return self.var[..., None].repeat(self.L.shape[-2], -1)


@dataclass(frozen=True, eq=False)
class Precision(Covariance):
    """The inverse of `matrix`, shaped `(..., m, m)`. A prior is flat along its null space.

    >>> alike = jaxest.Precision([[1, -1], [-1, 1]])  # penalises the difference, not the level
    >>> jaxest.lmmse(np.eye(2), [3, 0], noise=1, prior=alike).coef
    array([2., 1.])
    """

    matrix: Any
    core_axes = {"matrix": 2}

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        inverse, status = whitening(self.matrix)
        return noise.by_factor(rows, hermitian(inverse), status)

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        return prior.from_precision(self.matrix, dtype)

    def _between(self, H: Array) -> tuple[Array, Array]:
        inverse, status = whitening(self.matrix)
        return _gram(matmul(H, hermitian(inverse))).astype(H.dtype), status


@dataclass(frozen=True, eq=False)
class AR(Covariance):
    """A stationary process eₜ = a₁eₜ₋₁ + … + aₖeₜ₋ₖ + an innovation of variance `var`.

    `coefs` is shaped `(..., k)` and `var` `(...)`. Without `var`, `wls` estimates it as `scale`.
    Rows are evenly spaced in time; mark missing ones with `where`. No n×n matrix is formed.

    >>> jaxest.mse(np.ones((1, 1)), noise=jaxest.AR([0.5], 3.0)).round(6)
    np.float64(4.0)
    """

    coefs: Any
    var: Any = None
    core_axes = {"coefs": 1, "var": 0}

    @staticmethod
    def estimate(order: int = 1) -> "EstimatedAR":
        """As the `noise` of `wls`: learn each problem's coefficients by REML. See `Fit.noise`.

        >>> y = np.sin(np.arange(40) / 3) + np.cos(np.arange(40) ** 2)
        >>> jaxest.wls(np.ones((40, 1)), y, noise=jaxest.AR.estimate(1)).noise.coefs.round(1)
        array([0.4])
        """
        if not is_integer(order) or not 1 <= order <= MOST_LAGS:
            raise ValueError(f"order must be an integer from 1 to {MOST_LAGS}, not {order!r}.")
        return EstimatedAR(int(order))

    def _process(self, dtype: np.dtype) -> autoregression.Process:
        return autoregression.process(
            (_cast if np.iscomplexobj(self.coefs) else _real)(self.coefs, dtype)
        )

    def _whiten(self, rows: Rows, may_compress: bool) -> noise.Whitened:
        whitened = noise.by_filter(rows, self._process(rows.dtype), may_compress)
        return whitened._replace(variance=None if self.var is None else _real(self.var, rows.dtype))

    def _matrix(self, p: int, dtype: np.dtype) -> tuple[Array, Array]:
        ar, var = self._process(dtype), _real(self.var, dtype)
        root = autoregression.colour(ar, namespace(var).eye(p, dtype=dtype)[(None,) * var.ndim])
        return finite(var)[..., None, None] * _gram(root), self._status(ar, var)

    def _status(self, ar: autoregression.Process, var: Array) -> Array:
        return namespace(var).maximum(ar.status, noise.variance_status(var, var >= 0))

    def _as_prior(self, p: int, dtype: np.dtype) -> prior.Standardised:
        matrix, status = self._matrix(p, dtype)
        own = prior.from_matrix(matrix, dtype)
        return own._replace(status=namespace(status).maximum(own.status, status))

    def _after(self, H: Array) -> tuple[Array, Array]:
        matrix, status = self._matrix(H.shape[-1], H.dtype)
        return matmul(H, matrix), status

    def _between(self, H: Array) -> tuple[Array, Array]:
        ar, var = self._process(H.dtype), _real(self.var, H.dtype)
        columns = H.mT * namespace(H).ones_like(ar.variances[..., :1, None])
        root = jax.vjp(lambda z: autoregression.colour(ar, z), columns)[1](columns)[0].mT
        return finite(var)[..., None, None] * _gram(root), self._status(ar, var)


@jax.tree_util.register_static
@dataclass(frozen=True)
class EstimatedAR:
    """What `AR.estimate` returns."""

    order: int


def is_correlated(covariance: Covariance | None) -> bool:
    return covariance is not None and not isinstance(covariance, Isotropic | Diagonal)
