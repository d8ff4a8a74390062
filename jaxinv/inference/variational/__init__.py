"""Variational inference and the Laplace approximation."""
