"""The mode of a posterior, for any prior."""
