"""The Kalman filter and smoother."""
