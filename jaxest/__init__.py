"""Least squares, weighted least squares and the LMMSE for millions of problems at once, on JAX."""

import importlib

from jaxest import _startup  # noqa: F401
from jaxest.covariance import AR, Covariance, Dense, Diagonal, Factor, Isotropic, LowRank, Precision
from jaxest.estimators import error_cov, gain, lmmse, lse, mse, wls
from jaxest.fit import Fit
from jaxest.hypotheses import Contrast, FTest
from jaxest.robust import HAC, Cluster
from jaxest.rolling import rolling
from jaxest.status import EstimationError, EstimationWarning, Status
from jaxest.storage.files import load, save
from jaxest.summary import Summary, summarize
from jaxest.tuning.result import Tuned
from jaxest.tuning.tune import tune_prior
from jaxest.validation import LeaveOneOut, leave_one_out


def __getattr__(name: str) -> object:
    if name == "xarray":  # an extra, so it loads on first use
        return importlib.import_module("jaxest.xarray")
    raise AttributeError(f"module 'jaxest' has no attribute {name!r}")


__version__ = "0.2.0"

__all__ = [
    "AR",
    "HAC",
    "Cluster",
    "Contrast",
    "Covariance",
    "Dense",
    "Diagonal",
    "EstimationError",
    "EstimationWarning",
    "FTest",
    "Factor",
    "Fit",
    "Isotropic",
    "LeaveOneOut",
    "LowRank",
    "Precision",
    "Status",
    "Summary",
    "Tuned",
    "error_cov",
    "gain",
    "leave_one_out",
    "lmmse",
    "load",
    "lse",
    "mse",
    "rolling",
    "save",
    "summarize",
    "tune_prior",
    "wls",
]
