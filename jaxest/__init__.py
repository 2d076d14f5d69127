"""Least squares, weighted least squares and the LMMSE for millions of problems at once, on JAX."""

from jaxest.covariance import Covariance, Dense, Diagonal, Factor, Isotropic, Precision
from jaxest.estimators import error_cov, lmmse, lse, mse, wls
from jaxest.failures import EstimationError, EstimationWarning
from jaxest.fit import Fit
from jaxest.kernels.types import Status

__version__ = "0.1.0"

__all__ = [
    "Covariance",
    "Dense",
    "Diagonal",
    "EstimationError",
    "EstimationWarning",
    "Factor",
    "Fit",
    "Isotropic",
    "Precision",
    "Status",
    "error_cov",
    "lmmse",
    "lse",
    "mse",
    "wls",
]
