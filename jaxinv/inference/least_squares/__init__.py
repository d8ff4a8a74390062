"""Linear and nonlinear least squares, and ridge regression."""
