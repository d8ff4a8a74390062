"""Geometry: where a signal's values are, and the periodic embedding of a grid."""
