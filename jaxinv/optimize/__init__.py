"""Optimisers on arrays and callables: trust region, Newton's method, line search and Anderson mixing."""
