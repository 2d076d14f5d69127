"""Covariances of the noise and of the prior.

Each is a pytree, and its arrays may have leading batch axes that broadcast with the problems'.
"""

from dataclasses import dataclass
from typing import ClassVar

from jax.tree_util import GetAttrKey, register_pytree_with_keys
from jaxtyping import ArrayLike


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


@dataclass(frozen=True, eq=False)
class Isotropic(Covariance):
    """var · I, with `var` shaped `(...)`. A scalar given as a covariance means this.

    >>> jaxest.error_cov(np.eye(2), noise=jaxest.Isotropic(4.0))
    array([[4., 0.],
           [0., 4.]])
    """

    var: ArrayLike
    core_axes = {"var": 0}


@dataclass(frozen=True, eq=False)
class Diagonal(Covariance):
    """diag(var), with `var` shaped `(..., m)`.

    In a prior, 0 is a coefficient that is known and `inf` is one with no prior. In the noise,
    `inf` excludes a row.

    >>> jaxest.wls(np.ones((2, 1)), [0, 5], noise=jaxest.Diagonal([1, 4])).coef
    array([1.])
    """

    var: ArrayLike
    core_axes = {"var": 1}


@dataclass(frozen=True, eq=False)
class Dense(Covariance):
    """The Hermitian part of `matrix`, shaped `(..., m, m)`.

    Noise must be positive definite. A prior may be singular, and `inf` on its diagonal marks a
    coefficient with no prior.

    >>> jaxest.mse(np.ones((2, 1)), noise=jaxest.Dense([[1, 0.5], [0.5, 1]])).round(3)
    np.float64(0.75)
    """

    matrix: ArrayLike
    core_axes = {"matrix": 2}


@dataclass(frozen=True, eq=False)
class Factor(Covariance):
    """LLᴴ, with `L` shaped `(..., m, k)`. It need not be square or triangular.

    >>> jaxest.lmmse(np.eye(2), [3, 0], noise=1, prior=jaxest.Factor([[1], [1]])).coef
    array([1., 1.])
    """

    L: ArrayLike
    core_axes = {"L": 2}


@dataclass(frozen=True, eq=False)
class Precision(Covariance):
    """The inverse of `matrix`, shaped `(..., m, m)`. A prior is flat along its null space.

    >>> alike = jaxest.Precision([[1, -1], [-1, 1]])  # penalises the difference, not the level
    >>> jaxest.lmmse(np.eye(2), [3, 0], noise=1, prior=alike).coef
    array([2., 1.])
    """

    matrix: ArrayLike
    core_axes = {"matrix": 2}


@dataclass(frozen=True, eq=False)
class AR(Covariance):
    """A stationary process eₜ = a₁eₜ₋₁ + … + aₖeₜ₋ₖ + an innovation of variance `var`.

    `coefs` is shaped `(..., k)` and `var` `(...)`. Without `var`, `wls` estimates it as `scale`.
    Rows are evenly spaced in time; mark missing ones with `where`. No n×n matrix is formed.

    >>> jaxest.mse(np.ones((1, 1)), noise=jaxest.AR([0.5], 3.0)).round(6)
    np.float64(4.0)
    """

    coefs: ArrayLike
    var: ArrayLike | None = None
    core_axes = {"coefs": 1, "var": 0}


def is_correlated(covariance: Covariance | None) -> bool:
    return covariance is not None and not isinstance(covariance, Isotropic | Diagonal)
