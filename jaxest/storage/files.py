"""`save` and `load`."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxest.fit import Fit
from jaxest.host.arrays import is_dask
from jaxest.storage import results, values
from jaxest.summary import Summary
from jaxest.tuning.result import Tuned

FORMAT, VERSION = "jaxest", 1


def save(path: str | os.PathLike[str], result: Fit | Summary | Tuned) -> None:
    """Write a result with its names to that `.npz` file, which every later release can `load`.

    The file is written whole or not at all: if that fails, an earlier one stays as it was.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxest.save(path := pathlib.Path(folder, "fit.npz"), jaxest.lse({"x": [1, 2]}, [3, 6]))
    ...     jaxest.load(path).terms
    ('x',)
    """
    if not isinstance(result, Fit | Summary | Tuned):
        raise TypeError(
            f"save takes a path and then a Fit, Summary or Tuned, not a {type(result).__name__}."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
        raise TypeError("save needs values, which jit, vmap and grad hide. Call it outside.")
    result = result._without_data() if isinstance(result, Tuned) else result
    leaves, tree = jax.tree.flatten(result)
    if any(map(is_dask, leaves)):
        import dask

        result = jax.tree.unflatten(tree, dask.compute(*leaves))
    encode = values.Encoder()
    content = encode(results.record_of(result), "")
    header = json.dumps({"format": FORMAT, "version": VERSION, "content": content})

    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    with tempfile.TemporaryDirectory(prefix=".jaxest-", dir=target.parent) as folder:
        with open(new := Path(folder, "new"), "wb") as file:
            np.savez(file, allow_pickle=False, header=np.bytes_(header), **encode.arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


def load(path: str | os.PathLike[str]) -> Any:
    """The `Fit`, `Summary` or `Tuned` that `save` wrote, with NumPy arrays."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].item())
                if header["format"] != FORMAT:
                    raise KeyError("format")
                if (version := header["version"]) <= VERSION:
                    return results.result_of(values.decoded(header["content"], arrays))
        except (
            zipfile.BadZipFile,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            NotImplementedError,
        ) as error:
            raise ValueError(
                f"{path} was not written by jaxest.save, or it is cut short or damaged: {error}"
            ) from error
    raise ValueError(
        f"{path} has version {version} of the format, "
        f"and this jaxest reads up to {VERSION}. Upgrade it."
    )
