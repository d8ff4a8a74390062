"""Instruments: maps from a signal to noiseless data."""
