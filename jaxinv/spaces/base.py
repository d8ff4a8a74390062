"""The protocol of a space."""

import math

import equinox as eqx


class Space(eqx.Module):
    """The locations at which a field has values.

    A subclass defines `shape`, as a field or a property. Solvers use only this protocol; operations that
    depend on the geometry belong to `fields.base.Field`.
    """

    shape: eqx.AbstractVar[tuple[int, ...]]

    @property
    def ndim(self) -> int:
        """The number of axes of a signal."""
        return len(self.shape)

    @property
    def coordinate_axes(self) -> tuple[int, ...]:
        """For each coordinate of a location, the index of the correlation length that applies to it."""
        return tuple(range(self.ndim))

    @property
    def size(self) -> int:
        """The number of values in a signal."""
        return math.prod(self.shape)
