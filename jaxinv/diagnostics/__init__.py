"""Checks of a model against its data: residuals, cross-validation and calibration."""
