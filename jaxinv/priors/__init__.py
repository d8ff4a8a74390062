"""Prior distributions of a signal, other than correlated fields."""
