"""Each result as what it means, under the names of the format, and back.

These functions are all that knows both. When a class changes, they do and the format does not.
"""

from typing import Any

import numpy as np

from jaxest import covariance
from jaxest.fit import Fit
from jaxest.host.precision import has_precise, keeping_digits, on_host
from jaxest.inference.estimate import Estimate, FromResiduals
from jaxest.inference.uncertainty import Factored
from jaxest.inputs.labels import Axis, Groups, Names
from jaxest.inputs.problem import Options
from jaxest.model.autocorrelation.spectral import Filtered
from jaxest.model.stream import WORD, Stream
from jaxest.model.wide.error import Wide
from jaxest.summary import Summary
from jaxest.tuning.errors import WithLearnedMean
from jaxest.tuning.members import Learned
from jaxest.tuning.plan import Plan
from jaxest.tuning.result import Tuned
from jaxest.tuning.satterthwaite import Sensitivity

Record = dict[str, Any]

# From the name in the file to the name in the class.
ESTIMATE = {
    **{name: name for name in ("coef", "rss", "status", "nobs", "rank", "cond", "rounding")},
    **{name: name for name in ("residual_norm", "log_evidence", "effective_nobs", "test_dof")},
    "noise_variance": "variance",
    "centred_norm": "spread",
    "error_level": "level",
    "ar_coefs": "noise",
    "robust_null": "unjudged",
}
TUNED = (
    *("prior_cov", "params", "prior_mean", "prior_mean_cov", "scale", "log_evidence"),
    *("converged", "determined", "steps", "excluded"),
)
COVARIANCES = {
    "isotropic": covariance.Isotropic,
    "diagonal": covariance.Diagonal,
    "dense": covariance.Dense,
    "factor": covariance.Factor,
    "diagonal plus factor": covariance.LowRank,
    "isotropic plus factor": covariance.IsotropicLowRank,
    "autoregressive": covariance.AR,
}


def record_of(result: Fit | Summary | Tuned) -> Record:
    is_mixed, result = has_precise(result), on_host(result)
    if isinstance(result, Fit):
        own = {"kind": "fit", "axis": result._axis, **_of_estimate(result._estimate)}
    elif isinstance(result, Summary):
        own = {"kind": "summary", "axis": result._axis, **_of_summary(result)}
    else:
        own = {"kind": "tuned", "axis": result._plan.options.axis, **_of_tuned(result)}
    return own | {"double_beside_single": is_mixed} | _of_names(result._names)


def result_of(record: Record) -> Fit | Summary | Tuned:
    names = _names(record)
    if record["kind"] == "fit":
        return Fit(_held(_estimate(record), record), record["axis"], names)
    return {"summary": _summary, "tuned": _tuned}[record["kind"]](record, names)  # type: ignore[return-value]


def _held(arrays: Any, record: Record) -> Any:
    """So that they pass through `jit` as they did before."""
    return keeping_digits(arrays) if record["double_beside_single"] else arrays


def _of_names(names: Names) -> Record:
    def labels(values: Any) -> Any:
        if values is None or isinstance(getattr(values, "dtype", None), np.dtype):
            return values if values is None else np.asarray(values)
        return np.fromiter(values, object)

    groups = names.groups and {"labels": names.groups.values, "columns": list(names.groups.columns)}
    problems = [
        axis
        and {
            "labels": labels(axis.labels),
            "kind": axis.kind,
            "name": axis.name,
            "is_default": axis.is_default,
        }
        for axis in names.problems
    ]
    return {"terms": names.terms, "groups": groups, "problems": problems}


def _names(record: Record) -> Names:
    groups = record["groups"] and Groups(
        record["groups"]["labels"], tuple(record["groups"]["columns"])
    )
    return Names(record["terms"], groups, tuple(own and Axis(**own) for own in record["problems"]))


def _of_estimate(fit: Estimate) -> Record:
    return {stored: getattr(fit, own) for stored, own in ESTIMATE.items()} | {
        "scale": "estimated" if fit.scale_is_estimated else fit.scale,
        "errors": _of_errors(fit.uncertainty),
        "robust_errors": fit.sandwich and _of_errors(fit.sandwich),
        "unseen": fit.unseen and _of_estimate(fit.unseen),
    }


def _estimate(record: Record) -> Estimate:
    return Estimate(
        **{own: record[stored] for stored, own in ESTIMATE.items()},
        scale=FromResiduals() if isinstance(record["scale"], str) else record["scale"],
        uncertainty=_errors(record["errors"]),
        sandwich=record["robust_errors"] and _errors(record["robust_errors"]),
        unseen=record["unseen"] and _estimate(record["unseen"]),
    )


def _of_errors(own: Any) -> Record:
    match own:
        case Factored():
            return {"form": "root", "columns": own.factor, "rank": own.rank}
        case Wide():
            return {
                "form": "model",
                "X": own.X,
                "prior": _of_covariance(own.prior),
                "noise": own.variance,
            }
        case Filtered():
            return {
                "form": "basis",
                "B": own.basis,
                "D": own.D,
                "U": own.U,
                "null_of": _of_errors(own.plain),
            }
    parts = {"own": _of_errors(own.own), "mean": _of_errors(own.mean), "order": own.order}
    return {"form": "learned mean", "from_mean": own.through, **parts}


def _errors(own: Record) -> Any:
    match own["form"]:
        case "root":
            return Factored(own["columns"], own["rank"], None)
        case "model":
            return Wide(own["X"], _covariance(own["prior"]), own["noise"])
        case "basis":
            return Filtered(own["B"], own["D"], own["U"], _errors(own["null_of"]))
    return WithLearnedMean(
        _errors(own["own"]), own["from_mean"], _errors(own["mean"]), own["order"]
    )


def _of_covariance(own: Any) -> Record:
    (kind,) = (name for name, cls in COVARIANCES.items() if type(own) is cls)
    return {"type": kind, "arrays": [getattr(own, name) for name in own.core_axes]}


def _covariance(own: Record) -> Any:
    return COVARIANCES[own["type"]](*own["arrays"])


def _of_summary(summary: Summary) -> Record:
    own: Any = summary._stream
    return {
        "triangle": [own.triangle, own.correction],
        "nobs": np.asarray(own.nobs()),
        "effective_nobs": list(own.effective),
        "noise_logdet": list(own.logdet),
        "status": own.status,
        "noise_is_stated": summary._noise_is_known,
    }


def _summary(record: Record, names: Names) -> Summary:
    high, low = record["triangle"]
    rows: Any = tuple(np.asarray(word, np.int32) for word in divmod(record["nobs"], WORD))
    effective, logdet = tuple(record["effective_nobs"]), tuple(record["noise_logdet"])
    own = Stream(high, low, rows, effective, logdet, record["status"])
    return Summary(_held(own, record), record["noise_is_stated"], record["axis"], names)


def _of_tuned(tuned: Tuned) -> Record:
    plan, learned = tuned._plan, tuned._learned
    tests = learned.sensitivity
    return {name: getattr(tuned, name) for name in TUNED} | {
        "prior": _of_covariance(tuned.prior),
        "family": plan.family,
        "pooled": plan.pooled,
        "varying": plan.order[: plan.varying],
        "mean_is_given": plan.given > 0,
        "noise_level": learned.level,
        "mean_columns": learned.mean_factor,
        "rounding": learned.rounding,
        "satterthwaite": tests and {"root": tests.root, "slopes": tests.slopes, "rest": tests.rest},
        "fit": _of_estimate(tuned._rows),
    }


def _tuned(record: Record, names: Names) -> Tuned:
    varying, (p,) = record["varying"], record["prior_mean"].shape[-1:]
    plan = Plan(
        family=record["family"],
        order=(*varying, *(j for j in range(p) if j not in varying)),
        varying=len(varying),
        pooled=record["pooled"],
        given=len(varying) * record["mean_is_given"],
        options=Options(record["prior_mean"].dtype, False, record["axis"]),
    )
    tests = record["satterthwaite"] and Sensitivity(**record["satterthwaite"])
    learned = Learned(
        None,
        record["noise_level"],
        None,
        record["mean_columns"],
        record["rounding"],
        sensitivity=tests,
    )
    members = {name: record[name] for name in TUNED}
    return Tuned(
        _covariance(record["prior"]),
        **members,
        _rows=_held(_estimate(record["fit"]), record),
        _given=None,
        _learned=learned,
        _plan=plan,
        _names=names,
    )
