"""Timing and checking, for `jaxest bench` and for the comparisons in `bench/`."""
