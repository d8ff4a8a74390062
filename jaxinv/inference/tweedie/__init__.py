"""Posterior moments from the derivatives of the marginal density of the data."""
