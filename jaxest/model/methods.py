"""Choose how a checked call is estimated, and run that."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxest.core.arrays import pad_end
from jaxest.covariance import AR
from jaxest.host.arrays import is_jax
from jaxest.inference import sandwich
from jaxest.inference.estimate import Estimate
from jaxest.inputs.checks import Call
from jaxest.inputs.problem import Options, Problem, run_problem
from jaxest.model import estimates, groups, huber, padded
from jaxest.model.autocorrelation import general, spectral
from jaxest.model.rows import whitened_rows
from jaxest.robust import HAC
from jaxest.status import has_estimate


class Method(NamedTuple):
    estimate_scale: bool = False
    robust: str | HAC | None = None  # "HC0" to "HC3", or "cluster"
    huber: bool = False
    order: int = 0  # of the AR noise to estimate
    clusters: int = 0  # how many there are at most. Labels that are not traced set this.
    in_groups: bool = False
    one_design: bool = False  # see `spectral`. Chunks of a batch must agree on this,
    on_host: bool = False  # and so must a Dask graph and its blocks on this.


def run(call: Call, method: Method) -> Estimate:
    (problem, options, *_), table = call, groups.table_of(call)
    if method == Method(method.estimate_scale):
        problem = problem if table is None else table.compressed(problem, options)
        return run_problem(estimates.estimate, problem, options, method.estimate_scale)  # type: ignore[no-any-return]
    if table is not None and str(method.robust).startswith("HC") and not method.order:
        return table.run(
            groups.with_robust_errors, problem, options, method.estimate_scale, method.robust
        )  # type: ignore[no-any-return]
    if table is not None and any(
        isinstance(a, jax.core.Tracer) for a in (call.codes, problem.clusters)
    ):
        raise ValueError(
            "With groups=, Cluster, HAC, AR.estimate and loss='huber' need labels that are not "
            "traced. Close over them as NumPy arrays."
        )
    if isinstance(codes := problem.clusters, np.ndarray):
        codes = codes if table is None else _within_groups(codes, np.asarray(call.codes))
        problem, method = (
            problem._replace(clusters=codes),
            method._replace(clusters=int(codes.max(initial=0)) + 1),
        )
    if table is not None:
        return padded.run_groups(
            _estimate, problem, table, options, method._replace(in_groups=True)
        )

    n, p = problem.X.shape[-2:]
    whole = problem.weights is None and problem.where is None and not options.omit_nan
    shared = whole and math.prod(problem.X.shape[:-2]) == 1
    one_design = shared and method.order == 1 and options.dtype.kind != "c" and n > p + 1
    method = method._replace(one_design=one_design, on_host=not is_jax(problem))
    return run_problem(
        _estimate, problem, options, method, work=_work(method, n, p, options), threaded=True
    )  # type: ignore[no-any-return]


def _within_groups(clusters: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Numbered from 0 in each group."""
    count = int(clusters.max()) + 1
    pairs, index = np.unique(codes.astype(np.int64) * count + clusters, return_inverse=True)
    return (index - np.searchsorted(pairs, pairs // count * count)[index]).astype(np.int32)  # type: ignore[no-any-return]


def _work(method: Method, n: int, p: int, options: Options) -> int:
    """Temporary elements per problem, which set the size of a chunk."""
    if method.one_design and method.robust is None:
        return 2 * n + 10 * p
    size = method.order * (1 + (options.dtype.kind == "c"))
    return n * (p + 1) * (7 + size * (size + 1)) // (2 if method.order else 7)


def _estimate(problem: Problem, options: Options, method: Method) -> Estimate:
    kind, whitened = method.robust, whitened_rows(problem, options)
    if method.one_design and method.on_host and kind is None:
        return estimates.with_enough_rows(spectral.estimate(whitened.rows), options)
    if problem.clusters is not None and not (method.on_host or method.in_groups):
        stray = groups.stray_labels(whitened.rows, problem.clusters == method.clusters)
        whitened = whitened._replace(rows=whitened.rows.flagged(stray))
    fit, rows = (
        estimates.of_whitened(whitened, problem, options, method.estimate_scale),
        whitened.rows,
    )
    if method.huber:
        return huber.estimate(fit, rows)
    if method.order:
        coefs, status = general.learn(fit, rows, method.order, method.one_design)
        problem = problem._replace(noise=AR(coefs))
        whitened = whitened_rows(problem, options, may_compress=kind is None)
        own, rows = estimates.of_whitened(whitened, problem, options, True), whitened.rows
        fit = (
            own._replace(noise=coefs)
            .flagged(status)
            .flagged(fit.status * ~has_estimate(fit.status))
        )
    if isinstance(kind, HAC):
        return sandwich.with_serial_errors(fit, rows, kind)
    if kind == "cluster":
        n, codes = rows.y.shape[-1], problem.clusters  # no rows at all have become an excluded one
        count = min(method.clusters, n) if method.in_groups else method.clusters
        return sandwich.with_clustered_errors(
            fit, rows, pad_end(codes, -1, n - codes.shape[-1]).clip(max=count - 1), count
        )
    return sandwich.with_robust_errors(fit, rows, kind) if isinstance(kind, str) else fit
