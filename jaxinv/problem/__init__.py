"""A prior and a likelihood together: validation, linearisation and hyperparameters."""
