"""The protocol through which solvers see a field on any space."""

import abc
from typing import TYPE_CHECKING

from jaxtyping import Array, Float, Int

from jaxinv.priors.model import FieldComponent, Model
from jaxinv.responses.base import Response
from jaxinv.spaces.base import Space


class Field(Model):
    """A Gaussian field with its spectrum evaluated: `s = mean + B xi`, for a linear map `B`.

    A new space needs a subclass. The dense and CG solvers then work on it; a faster solver for it is one
    more entry in `solvers.selection`.
    """

    if TYPE_CHECKING:  # a subclass has this field

        @property
        def mean(self) -> Float[Array, "*#space"]: ...

    @property
    @abc.abstractmethod
    def space(self) -> Space:
        """The space on which the signal is defined."""

    @property
    def is_heavily_padded(self) -> bool:
        """Whether it may have many times more latents than signal values."""
        return False

    @abc.abstractmethod
    def compute_pixel_std(self) -> Float[Array, "*space"]:
        """Return the prior standard deviation of each value, `sqrt(diag(B B^T))`, to rounding."""

    @abc.abstractmethod
    def transform_probe(self, values: Float[Array, "*latent"]) -> Float[Array, "*latent"]:
        """Apply an orthogonal map under which adjacent `values` affect adjacent locations of the signal."""

    @abc.abstractmethod
    def find_dominant_modes(self, count: int) -> Int[Array, " mode"]:
        """Return the flat indices of at most `count` latents with the most prior variance at large scales."""

    def fold_convolution(self, response: Response) -> "Field | None":
        """Return the field `response(self)` if it costs no more to evaluate than `self`, or else None."""
        return None

    def get_offset_mode(self) -> tuple[Float[Array, ""] | int, Float[Array, ""]] | None:
        """Return the gain and prior std of the first latent if it adds a constant, and otherwise None."""
        return None

    def find_components(self, xi: Array) -> list[FieldComponent]:
        return [FieldComponent(0, self, lambda s: s)]

    def convert_closures(self) -> Model:
        return self
