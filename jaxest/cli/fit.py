"""`jaxest fit`: from .npy files to a folder of results."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

import jaxest
from jaxest.cli import files
from jaxest.status import count_statuses, describe, has_estimate

MEMBERS = ("coef", "stderr", "mse", "rss", "scale", "nobs", "dof", "rank", "cond", "status")
LEARNED = ("prior_cov", "prior_mean", "prior_mean_cov", "scale", "converged", "determined")
RESULTS = {*MEMBERS, *LEARNED, "cov", "r2", "log_evidence"}


def add_arguments(fit: argparse.ArgumentParser) -> None:
    fit.add_argument("X", type=Path, help="the design, (..., n, p)")
    fit.add_argument("y", type=Path, help="the responses, (..., n)")
    fit.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder of results")
    fit.add_argument("--overwrite", action="store_true", help="replace the results in it")
    fit.add_argument(
        "--weights", type=Path, metavar="FILE", help="like y, proportional to 1/variance"
    )
    fit.add_argument(
        "--where", "--mask", type=Path, metavar="FILE", help="boolean, like y: the rows to use"
    )
    fit.add_argument("--omit-nan", action="store_true", help="skip rows that hold NaN")
    fit.add_argument("--axis", type=int, default=-1, help="the row axis of y, weights and mask")
    fit.add_argument(
        "--noise", type=float, metavar="VAR", help="the noise variance at weight 1, if known"
    )
    fit.add_argument("--cov", action="store_true", help="write the error covariances too")
    prior = fit.add_mutually_exclusive_group()
    prior.add_argument(
        "--prior",
        metavar="VAR|FILE",
        help="a variance, or a file of shape (p,) or (p, p); needs --noise",
    )
    prior.add_argument(
        "--tune", choices=("isotropic", "diagonal", "full"), help="learn a prior of this kind"
    )
    fit.add_argument("--prior-mean", type=Path, metavar="FILE", help="of shape (..., p)")
    fit.add_argument("--per-problem", action="store_true", help="with --tune: one prior each")


def _prior(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        array = files.load(Path(text))
    if array.ndim > 2:
        raise ValueError(f"{text} must have shape (p,) or (p, p), but it has shape {array.shape}.")
    return (jaxest.Isotropic, jaxest.Diagonal, jaxest.Dense)[array.ndim](array)


def _results(arguments: argparse.Namespace) -> dict[str, Any]:
    X, y, weights, where, mean = (
        None if path is None else files.load(path)
        for path in (
            arguments.X,
            arguments.y,
            arguments.weights,
            arguments.where,
            arguments.prior_mean,
        )
    )
    assert X is not None and y is not None
    rows: dict[str, Any] = {
        "where": where,
        "axis": arguments.axis,
        "nan_policy": "omit" if arguments.omit_nan else "propagate",
    }
    learned = {}
    if arguments.tune:
        pooled = False if arguments.per_problem else None
        tuned = jaxest.tune_prior(
            X,
            y,
            prior=arguments.tune,
            pooled=pooled,
            prior_mean=mean,
            noise=arguments.noise,
            weights=weights,
            **rows,
        )
        fit, learned = tuned.fit, {name: getattr(tuned, name) for name in LEARNED}
    elif arguments.prior:
        fit = jaxest.lmmse(
            X,
            y,
            noise=arguments.noise,
            prior=_prior(arguments.prior),
            prior_mean=mean,
            weights=weights,
            **rows,
        )
    elif weights is None:
        fit = jaxest.lse(X, y, scale=arguments.noise, **rows)
    else:
        fit = jaxest.wls(X, y, weights=weights, scale=arguments.noise, **rows)
    names = [*MEMBERS, "r2" if hasattr(fit, "r2") else "log_evidence", *["cov"] * arguments.cov]
    return {name: getattr(fit, name) for name in names} | learned


def run(arguments: argparse.Namespace) -> None:
    if arguments.prior and arguments.noise is None:
        raise ValueError("--prior needs --noise. To learn both, pass --tune.")
    if arguments.prior_mean and not (arguments.prior or arguments.tune):
        raise ValueError("--prior-mean needs --prior or --tune.")
    if arguments.per_problem and not arguments.tune:
        raise ValueError("--per-problem needs --tune.")
    inputs = [value for value in vars(arguments).values() if isinstance(value, Path)] + [
        Path(arguments.prior or ".")
    ]
    folder = files.ResultsFolder(arguments.out, RESULTS, arguments.overwrite, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxest.EstimationWarning)  # the counts are printed
        results = _results(arguments)
    if results["status"].size and not has_estimate(results["status"]).any():
        raise ValueError(f"{describe(results['status'])} Nothing was written.")
    folder.save(results)
    for status, count in count_statuses(results["status"]).items():
        print(f"{status.name:<20}{count:>12}")
    for name in "converged", "determined":
        if name in results and not results[name].all():
            print(
                f"jaxest: warning: the prior is not {name} everywhere; see {name}.npy",
                file=sys.stderr,
            )
