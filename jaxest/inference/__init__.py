"""Errors, tests and robust covariances: what follows from a solution."""
