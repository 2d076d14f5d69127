"""Read and write the command line's .npy files."""

import contextlib
import os
import signal
import tempfile
import tokenize
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np


def load(path: Path) -> np.ndarray:
    """Memory-mapped, which also means that nothing is ever unpickled."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise OSError(f"{path}: {error.strerror}") from None
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        cause = "it is truncated" if "file size" in str(error) or "EOF" in str(error) else error
        raise ValueError(f"{path} is not a whole .npy file of numbers: {cause}") from None


@contextlib.contextmanager
def results_folder(
    folder: Path, names: Collection[str], overwrite: bool, inputs: Collection[Path]
) -> Iterator[Callable[[dict[str, np.ndarray]], None]]:
    """Check the folder before the work starts, and give a function that saves all results or none.

    `names` are all the results that any run writes, so that none is left over from an earlier one.
    """
    kept = {path.resolve() for path in inputs}

    def earlier() -> list[Path]:
        found = sorted(path for name in names if (path := folder / f"{name}.npy").exists())
        if found and not overwrite:
            raise FileExistsError(f"{found[0]} exists. Pass --overwrite, or another --out.")
        if clash := [path for path in found if path.resolve() in kept]:
            raise FileExistsError(
                f"{clash[0]} is an input, and would be replaced. Pass another --out."
            )
        return found

    earlier()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:

        def save(results: dict[str, np.ndarray]) -> None:
            for name, array in results.items():
                try:
                    with open(Path(staging, f"{name}.npy"), "wb") as file:
                        np.save(file, array)
                        file.flush()
                        os.fsync(file.fileno())
                except OSError as error:
                    raise OSError(
                        f"cannot write {name}.npy in {folder}; is the disk full? ({error})"
                    ) from None
            with _uninterrupted():
                stale = [path for path in earlier() if path.stem not in results]
                for path in Path(staging).iterdir():
                    path.replace(folder / path.name)
                for path in stale:
                    path.unlink()

        yield save


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    handlers = {
        number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
