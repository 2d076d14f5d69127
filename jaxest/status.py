"""The outcome of each problem, and how failures are reported."""

import enum
import os
import warnings
from typing import Any

import numpy as np
from jax import Array


class Status(enum.IntEnum):
    """The outcome of one problem. Where several apply, the highest is reported.

    >>> jaxest.Status(jaxest.lse(np.eye(2), np.ones(2)).status).name
    'OK'
    """

    OK = 0
    """The estimate is unique and accurate."""
    RANK_DEFICIENT = 1
    """The data do not determine every coefficient; `coef` is the minimum-norm solution."""
    NO_DATA = 2
    """No row is in use, or fewer than `min_nobs`; the results are NaN."""
    NONFINITE = 3
    """A value in use is NaN or infinite; the results are NaN."""
    INVALID_COVARIANCE = 4
    """A negative weight or variance, or an asymmetric or indefinite matrix; the results are NaN."""
    INVALID_LABEL = 5
    """A row in use has a traced label outside 0 to num_groups − 1; the results are NaN."""
    NOT_CONVERGED = 6
    """The search for AR coefficients or for Huber's estimate did not end; the results are NaN."""


def flag(condition: Array, status: Status) -> Array:
    """`status` where the condition holds and OK elsewhere. Flags combine with `maximum`."""
    return condition.astype(np.int8) * np.int8(status.value)


def has_estimate(status: Array) -> Array:
    return status <= Status.RANK_DEFICIENT.value


_CAUSES = {
    Status.RANK_DEFICIENT: "the minimum-norm solution is given",
    Status.NO_DATA: "no row is in use, or too few for min_nobs or AR.estimate",
    Status.NONFINITE: 'NaN or inf is in use; nan_policy="omit" skips rows with NaN',
    Status.INVALID_COVARIANCE: "a negative weight, zero noise, or an invalid covariance",
    Status.INVALID_LABEL: "a label is outside num_groups or count; exclude its row with where=",
    Status.NOT_CONVERGED: "the search did not end",
}


class EstimationWarning(RuntimeWarning):
    """Some problems of a NumPy call have a status other than OK, or tuning did not converge.

    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=jaxest.EstimationWarning):
    ...     jaxest.lse([[1]], [np.nan])
    Fit(coef=[nan], nobs=1, status=NONFINITE)
    """


class EstimationError(np.linalg.LinAlgError):
    """Raised by `Fit.raise_if_failed`. It is a `ValueError`.

    >>> import jax.numpy as jnp
    >>> jaxest.lse([[1]], jnp.array([jnp.nan])).raise_if_failed()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    jaxest.status.EstimationError: 1 of 1 problems are not OK: 1 NONFINITE ...
    """


def count_statuses(status: np.ndarray) -> dict[Status, int]:
    counts = {member: int(np.count_nonzero(status == member.value)) for member in Status}
    return {member: count for member, count in counts.items() if count}


def describe(status: np.ndarray) -> str | None:
    """What went wrong, if anything did."""
    if not status.any():
        return None
    counts = count_statuses(status)
    counts.pop(Status.OK, None)
    causes = "; ".join(
        f"{count} {member.name} ({_CAUSES[member]})" for member, count in counts.items()
    )
    return f"{sum(counts.values())} of {status.size} problems are not OK: {causes}."


def warn(message: str | None) -> None:
    """Warn at the line that called the library."""
    if message is None:
        return
    own = os.path.dirname(__file__) + os.sep
    warnings.warn(message, EstimationWarning, skip_file_prefixes=(own,))


def reported(result: Any) -> Any:
    """`result`, after one warning about its statuses if it came from a NumPy call."""
    if isinstance(result.status, np.ndarray):
        warn(describe(result.status))
    return result
