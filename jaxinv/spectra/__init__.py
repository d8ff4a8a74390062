"""Stationary covariances, as amplitudes at the frequencies of a space."""
