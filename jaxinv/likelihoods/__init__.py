"""Distributions of the data given a prediction."""
