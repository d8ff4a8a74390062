"""Error measures for the response tests."""

import numpy as np


def compute_relative_error(x, exact):
    return np.linalg.norm(np.asarray(x) - exact) / np.linalg.norm(exact)
