"""Asymptotically exact posterior samples, by a method that suits what the prior offers."""
