"""Read and write the command line's .npy files."""

import contextlib
import os
import shutil
import tempfile
import tokenize
import uuid
from collections.abc import Collection
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from jaxest.cli import interrupts


def load(path: Path) -> np.ndarray:
    """Memory-mapped, which also means that nothing is ever unpickled."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise OSError(f"{path}: {error.strerror}") from None
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        cause = "it is truncated" if "file size" in str(error) or "EOF" in str(error) else error
        raise ValueError(f"{path} is not a whole .npy file of numbers: {cause}") from None


class ResultsFolder:
    """It is checked before the work starts, and takes all results or none.

    `names` are all the results that any run writes, so that none is left over from an earlier one.
    """

    def __init__(
        self, folder: Path, names: Collection[str], overwrite: bool, inputs: Collection[Path]
    ) -> None:
        self.folder, self.names, self.overwrite = folder, names, overwrite
        self.inputs = {path.resolve() for path in inputs}
        self._earlier()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()

    def _earlier(self) -> list[Path]:
        found = sorted(
            path for name in self.names if (path := self.folder / f"{name}.npy").exists()
        )
        if found and not self.overwrite:
            raise FileExistsError(f"{found[0]} exists. Pass --overwrite, or another --out.")
        if clash := [path for path in found if path.resolve() in self.inputs or path.is_dir()]:
            raise FileExistsError(
                f"{clash[0]} is an input or a folder, and would be replaced. Pass another --out."
            )
        return found

    def save(self, results: dict[str, np.ndarray]) -> None:
        staging = self.folder / f".partial-{uuid.uuid4().hex}"
        with interrupts.stopping(lambda: shutil.rmtree(staging, ignore_errors=True)):
            try:
                (staging / "earlier").mkdir(parents=True)
                for name, array in results.items():
                    self._write(staging / f"{name}.npy", array)
                with interrupts.held():
                    self._exchange(staging)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _write(self, path: Path, array: np.ndarray) -> None:
        try:
            with open(path, "wb") as file:
                # Given a real file, NumPy writes through C, and misses a failure in the last bytes.
                np.save(SimpleNamespace(write=file.write), array)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(
                f"cannot write {path.name} in {self.folder}; is the disk full? ({error})"
            ) from None

    def _exchange(self, staging: Path) -> None:
        """The earlier results go aside first, so that a move that fails can be undone."""
        moves = [(path, staging / "earlier" / path.name) for path in self._earlier()]
        moves += [(path, self.folder / path.name) for path in staging.glob("*.npy")]
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
