"""Seeded problems."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Draw:
    """The random source of a suite, and how large its cases are."""

    rng: np.random.Generator
    elements: int  # in a case's input
    cases: int  # per precision, where shapes are drawn

    @property
    def growth(self) -> int:
        """How many times the usual size a workload has."""
        return 10 if self.elements >= 200_000_000 else 1

    def integer(self, low: int, high: int) -> int:
        """Log-uniform, ends included."""
        return int(math.exp(self.rng.uniform(math.log(low), math.log(high + 1))))

    def shape(
        self, columns: tuple[int, int] = (1, 8), rows: tuple[int, int] = (8, 1000)
    ) -> tuple[int, int, int]:
        p = int(self.rng.integers(columns[0], columns[1] + 1))
        n = self.integer(max(rows[0], p + 2), rows[1])
        return self.count(n * (p + 1) + 2 * p * p), n, p

    def count(self, each: int) -> int:
        return max(16, self.elements // each)

    def scaled(self, usual: int) -> int:
        """A batch that a target names, smaller in a small run."""
        return max(16, int(usual * min(1, self.elements / 1e7)))

    def normal(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        real = np.finfo(dtype).dtype
        if np.dtype(dtype).kind == "c":
            return self.rng.standard_normal((*shape, 2), real).view(dtype)[..., 0]
        return self.rng.standard_normal(shape, real)

    def responses(self, X: np.ndarray, count: int) -> np.ndarray:
        """Close fits, which cost jaxest a residual pass whenever rss is read."""
        coef = self.normal((count, X.shape[-1]), X.dtype)
        mean = coef @ X.T if X.ndim == 2 else np.einsum("bnp,bp->bn", X, coef)
        return mean + 0.1 * self.normal(mean.shape, X.dtype)

    def problems(self, count: int, n: int, p: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        X = self.normal((count, n, p), dtype)
        return X, self.responses(X, count)
