"""Approximate inverses of the latent precision matrix."""
