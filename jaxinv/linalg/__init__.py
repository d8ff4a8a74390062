"""Linear algebra on arrays and callables: CG, iterative refinement, dense factors and Lanczos."""
