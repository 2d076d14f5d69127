"""Compile a function of one pointer with Numba, through its cache where that works."""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import compiler

from jaxest.core import algebra, entries, rank, steps
from jaxest.core.cpu import target
from jaxest.core.cpu.lanes import Builder, Lanes, Value, define

_RESULTS = {None: types.void, bool: types.boolean, int: types.int64, float: types.float64}
_subroutines: Any = weakref.WeakKeyDictionary()  # those that each library has so far
_loaded: list[Any] = []


def subroutine[F: Callable[..., Any]](function: F, attributes: tuple[str, ...] = ("optsize",)) -> F:
    """Let kernels call a function, whose annotation gives the type of its result.

    It is compiled into its kernel's own library. Numba's `register_jitable` makes a library per
    function, and optimises each again inside every caller, which takes twice as long in all.
    """
    annotation = function.__annotations__["return"]

    def result(first: Any, *_: Any) -> Any:
        if annotation in _RESULTS:
            return _RESULTS[annotation]
        return Lanes(
            np.finfo(getattr(first, "entry", first).number).dtype,
            flags=annotation is entries.Condition,
        )

    def lower(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        library = context.active_code_library
        known = _subroutines.setdefault(library, {})
        if (function, signature) not in known:
            flags = compiler.Flags()
            flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
            flags.no_rewrites, flags.error_model = True, "numpy"
            description = known[function, signature] = compiler.compile_extra(
                context.typing_context,
                context,
                function,
                signature.args,
                signature.return_type,
                flags,
                {},
                library,
            ).fndesc
            # Its loops are on whole vectors already. Unrolling them would only cost time.
            for attribute in attributes:
                library.get_function(description.mangled_name).add_function_attribute(attribute)
        return context.call_internal(builder, known[function, signature], signature, args)

    define(function, result, lower, [types.VarArg(types.Any)])
    return function


def never_inlined[F: Callable[..., Any]](function: F) -> F:
    """A subroutine that stays a call."""
    return subroutine(function, ("optsize", "noinline"))


for _module in algebra, rank, steps:
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__:
            subroutine(_function)


@functools.cache
def _version() -> str:
    """Of all that the machine code depends on. Numba itself watches one source file only."""
    digest = hashlib.sha256(f"{numba.__version__} {target.NAME} {target.FEATURES}".encode())
    core = Path(algebra.__file__).parent
    for path in [*sorted(core.rglob("*.py")), core.parent / "status.py"]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def compiled(function: Any, signature: Any, name: str) -> int:
    """The address of the function's machine code, which stays for the life of the process."""
    # Each variant gets cache files of its own: processes that add to one index can mix them up.
    variant = FunctionType(function.__code__, function.__globals__)
    variant.__qualname__ = f"{name}_{_version()}"
    options = {"_nrt": False, "error_model": "numpy"}  # kernels neither allocate nor raise
    try:
        code = numba.cfunc(signature, cache=True, **options)(variant)
    except numba.core.errors.NumbaError:
        raise
    except Exception:  # no folder is writable, the disk is full, or a cached file is damaged
        code = numba.cfunc(signature, **options)(variant)
    _loaded.append(code)
    return int(code.address)
