"""Correlated fields: a space and a spectrum, as a generative map."""
