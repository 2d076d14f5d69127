"""What differs between devices, and how far each precision can be trusted."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """How one kind of device runs the kernels."""

    double_sums: bool  # single-precision data is summed in double precision
    chunk_bytes: int  # temporaries of the problems that are solved together
    rescue_bytes: int  # the same, for the problems gathered for QR
    qr_rows: int  # half the most rows of one Householder QR; longer matrices go by blocks
    split_fusions: bool  # see `apart`

    def working_dtype(self, data: jax.Array) -> jnp.dtype:
        return jnp.promote_types(data.dtype, jnp.float64) if self.double_sums else data.dtype

    def widen(self, data: jax.Array) -> jax.Array:
        return data.astype(self.working_dtype(data))

    def stored(self, values: T) -> T:
        """Like `apart`, but what feeds the values still fuses. The loop never runs, nor copies."""
        if not self.split_fusions:
            return values
        never = lax.optimization_barrier(jnp.array(False))
        return lax.while_loop(
            lambda state: state[0],
            lambda state: (~state[0], jax.tree.map(jnp.negative, state[1])),
            (never, values),
        )[1]

    def apart(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` so that XLA stores its result, and fuses it with nothing around it.

        On the CPU, XLA otherwise recomputes each step of a factorisation inside all later ones.
        JAX 0.10 drops an optimisation barrier before it fuses, but never fuses across a branch.
        """
        if not self.split_fusions:
            return function(*args)
        function = jax.jit(function, inline=True)
        zeros = jax.eval_shape(function, *args)
        return lax.cond(
            lax.optimization_barrier(jnp.array(True)),
            function,
            lambda *_: jax.tree.map(jnp.zeros_like, zeros),
            *args,
        )


CORES = min(16, os.cpu_count() or 1)
CPU = Route(
    double_sums=True,
    chunk_bytes=CORES * (2 << 20),
    rescue_bytes=CORES * (128 << 10),
    qr_rows=512,
    split_fusions=True,
)
# Many accelerators have little or no float64. Their chunks only bound the memory, and
# past 128 rows cuSOLVER forms Q one problem at a time.
ACCELERATOR = Route(
    double_sums=False, chunk_bytes=2 << 30, rescue_bytes=64 << 20, qr_rows=64, split_fusions=False
)
