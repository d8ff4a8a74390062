"""Solvers for systems with no prior."""
