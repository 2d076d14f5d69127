"""Noise, priors and groups as rows, and the estimators as functions of a checked problem."""
