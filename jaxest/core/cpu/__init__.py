"""The CPU route: Numba compiles the algebra with a problem per SIMD lane."""
