"""Labels and nested parameters as JSON, in which an array stands as its name in the file."""

import datetime
import zoneinfo
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest.inputs.frames import is_a
from jaxest.inputs.labels import is_missing


class Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}

    def __call__(self, value: Any, name: str) -> Any:
        """What JSON lacks becomes an object with one key, which is its kind."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OT":
            if isinstance(value, np.generic) and value.dtype.kind not in "mM":
                return self(value.item(), name)
            while name in self.arrays:  # a key with a dot in it can repeat a name
                name += "_"
            self.arrays[name] = np.asarray(value)
            return {"array" if isinstance(value, np.ndarray) else "scalar": name}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {k: self(v, f"{name}.{k}" if name else k) for k, v in value.items()}}
        if isinstance(value, list) or type(value) in (tuple, np.ndarray):
            items = [self(item, f"{name}.{i}") for i, item in enumerate(value)]
            return (
                items
                if isinstance(value, list)
                else {"tuple" if type(value) is tuple else "objects": items}
            )
        return self._label(value, name)

    def _label(self, value: Any, name: str) -> Any:
        if is_missing(value):
            return None
        if isinstance(value, datetime.datetime):
            zone = getattr(value.tzinfo, "key", None)
            return {
                "timestamp" if hasattr(value, "asm8") else "datetime": [value.isoformat(), zone]
            }
        if isinstance(value, datetime.date):
            return {"date": value.isoformat()}
        if isinstance(value, datetime.timedelta):
            return self(getattr(value, "asm8", np.timedelta64(value)), name)
        if is_a(value, "pandas", "Period"):
            return {"period": [value.ordinal, value.freqstr]}
        if is_a(value, "pandas", "Interval"):
            return {"interval": self([value.left, value.right, value.closed], name)}
        raise TypeError(
            f"save cannot store the {type(value).__name__} in {name}. It takes text, integers, "
            "floats, dates and timestamps, in lists, plain tuples and dicts with text keys."
        )


def decoded(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [decoded(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, own),) = value.items()
    match kind:
        case "array":
            return arrays[own]
        case "scalar":
            return arrays[own][()]
        case "dict":
            return {key: decoded(item, arrays) for key, item in own.items()}
        case "tuple":
            return tuple(decoded(own, arrays))
        case "objects":
            return np.fromiter(decoded(own, arrays), object, len(own))
        case "date":
            return datetime.date.fromisoformat(own)
        case "datetime":
            time = datetime.datetime.fromisoformat(own[0])
            return time.astimezone(zoneinfo.ZoneInfo(own[1])) if own[1] else time
    import pandas as pd

    match kind:
        case "timestamp":
            return pd.Timestamp(own[0]).tz_convert(own[1]) if own[1] else pd.Timestamp(own[0])
        case "period":
            return pd.Period(ordinal=own[0], freq=own[1])
        case "interval":
            return pd.Interval(*decoded(own, arrays))
    raise KeyError(kind)
