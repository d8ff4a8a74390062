"""Solvers of a linear system, their variances and log-determinants, and the selection among them."""
