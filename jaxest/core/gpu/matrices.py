"""Matrices of traced entries. Their indices are constants, so the entries stay in registers."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp

from jaxest.core.entries import Column, Entry, Part


class Entries:
    """With the indexing that `core.entries` describes. An entry is zero until it is set."""

    def __init__(self, cells: dict[Any, Entry], part: Part, zero: Entry, is_block: bool) -> None:
        self.cells, self.part, self.zero, self.is_block = cells, part, zero, is_block
        self.shape = part.shape

    def _key(self, index: Any) -> tuple[str, int, int]:
        i, j = index if isinstance(index, tuple) else (0, index)
        name, top, left, _, down, along = self.part
        return name, top + i * down[0] + j * along[0], left + i * down[1] + j * along[1]

    def __getitem__(self, index: Any) -> Entry:
        if self.is_block and not isinstance(index, tuple):
            return Column([self[index, i] for i in range(self.shape[1])])
        return self.cells.get(self._key(index), self.zero)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.is_block and not isinstance(index, tuple):
            for i in range(self.shape[1]):
                self[index, i] = value.rows[i] if isinstance(value, Column) else value
        else:
            is_number = isinstance(value, int | float)
            self.cells[self._key(index)] = jnp.full_like(self.zero, value) if is_number else value

    def indices(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(self.shape[0]) for j in range(self.shape[1])]


def workspace(fields: Mapping[str, Any], blocks: tuple[str, ...], zero: Entry) -> Any:
    """A job as `core.steps` sees one. A field is a setting, a matrix's shape, or a `Part`."""
    cells: dict[Any, Entry] = {}

    def made(name: str, value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        part = value if isinstance(value, Part) else Part(name, 0, 0, value)
        return Entries(cells, part, zero, name in blocks)

    return SimpleNamespace(cells=cells, **{name: made(name, v) for name, v in fields.items()})
