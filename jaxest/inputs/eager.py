"""Make an eager call on JAX arrays one compiled call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxest.covariance import Covariance

COUNTS = ("axis", "min_nobs")
OPERANDS = ("weights", "where", "noise", "prior", "prior_mean", "scale")


def checked_once[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Check each kind of call only while it is traced: the checks take longer than a small fit."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(options: tuple[Any, ...], *args: Any, **values: Any) -> T:
        return function(*args, **values, **dict(options))

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        options = {k: v for k, v in keywords.items() if type(v) is (int if k in COUNTS else str)}
        values = {k: v for k, v in keywords.items() if k not in options}
        if args and all(map(_is_local, args)) and all(map(_is_operand, values.items())):
            return compiled(tuple(options.items()), *args, **values)  # type: ignore[no-any-return]
        return function(*args, **keywords)

    return call


def _is_local(value: Any) -> bool:
    """A trace would hide how an array is sharded."""
    concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return concrete and not isinstance(value.sharding, NamedSharding)


def _is_operand(keyword: tuple[str, Any]) -> bool:
    name, value = keyword
    if name not in OPERANDS:
        return value is None
    parts = vars(value).values() if isinstance(value, Covariance) else [value]
    return all(x is None or _is_number(x) or _is_local(x) for x in parts)


def _is_number(value: Any) -> bool:
    """One that a trace can take without rounding it to 0 or inf."""
    return type(value) is float and (value == 0 or 1e-37 < abs(value) < 1e38)
