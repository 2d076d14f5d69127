"""Estimate autoregressive noise per problem, by REML."""
