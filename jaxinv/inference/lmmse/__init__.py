"""The linear minimum mean squared error estimator."""
