"""The marginal likelihood of a linear Gaussian model, and its maximisation."""
