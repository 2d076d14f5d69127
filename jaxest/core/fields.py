"""What a kernel's job holds for `core.steps`: its settings, and the shapes of its matrices."""

from collections.abc import Container
from typing import Any

from jaxest.core.entries import Part
from jaxest.core.types import Prior, Rows, Solution, Triangle

ROWS = ("X", "y", "weights", "mask", "ones", "index")  # the arrays that have an entry per row


def inputs(rows: Rows, prior: Prior | None) -> dict[str, Any]:
    """The arrays, by the names of the matrices that they go into."""
    arrays = dict(zip(ROWS, (*rows[:4], rows.constant, rows.index), strict=True))
    arrays["given_status"] = rows.status
    if prior is not None:
        root = "root_diagonal" if prior.is_diagonal else "root"
        arrays |= {root: prior.root, "flat": prior.flat, "mean": prior.mean}
    return {name: array for name, array in arrays.items() if array is not None}


def of_rows(
    p: int, has_constant: bool, k: int, height: int, omit_nan: bool, arrays: Container[str]
) -> dict[str, Any]:
    """For a block of rows with k responses. `arrays` names the inputs and the outputs."""
    width = p + has_constant + k
    return dict.fromkeys(["nobs", "given_status", "row_status"], (1, 1)) | {
        "omit_nan": omit_nan,
        "has_constant": has_constant,
        "has_weights": "weights" in arrays,
        "wants_logs": "log_weights" in arrays,
        "log_sums": (2, 1),
        "log_weights": Part("log_sums", 0, 0, (1, 1)),
        "X": (height, p),
        "A": (width, height),
        "y": Part("A", p + has_constant, 0, (k, height)),
        "ones": Part("A", p, 0, (1, height)),
        "weights": (1, height),
        "peaks": (1, width),
    }


def of_solution(p: int, has_constant: bool, k: int, arrays: Container[str]) -> dict[str, Any]:
    m = p + has_constant
    shapes = {
        "root inverse N factor": (p, p),
        "mean z coef shift": (k, p),
        "flat sizes basis_sizes null": (1, p),
        "centre spread misfit_norm rss residual_norm misfit rounding status": (k, 1),
        "design_status inflation logdet cond rank": (1, 1),
    }
    return {name: shape for names, shape in shapes.items() for name in names.split()} | {
        "solves": any(name in arrays for name in {*Solution._fields} - {*Triangle._fields}),
        "has_prior": "flat" in arrays,
        "has_mean": "mean" in arrays,
        "diagonal": "root_diagonal" in arrays,
        "wants_factor": "factor" in arrays,
        "wants_logdet": "logdet" in arrays,
        "T": (m + 1, m + k),
        "R": Part("T", 0, 0, (m + 1, p)),
        "constant": Part("T", 0, p, (1, m + 1), column_step=(1, 0)),
        "c": Part("T", 0, m, (m + 1, k)),
        "projection": Part("T", 0, m, (k, m + 1), (0, 1), (1, 0)),
        "root_diagonal": Part("root", 0, 0, (1, p), column_step=(1, 1)),
        "P": (p + 1, p + k),
        "Pc": Part("P", 0, p, (p + 1, k)),
        "row": (1, m + k),
        "work": (m + 1, 1),
    }
