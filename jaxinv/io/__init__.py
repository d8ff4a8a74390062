"""Files, checkpoints and xarray."""
