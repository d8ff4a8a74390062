"""The continuous process of a field prior at new points, for `Posterior.predict`."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxinv.core.arrays import is_traced
from jaxinv.core.compilation import jit_stage
from jaxinv.core.containers.values import as_numpy
from jaxinv.core.faults import Faults, merge_faults
from jaxinv.fields.correlated_field import CombineComplex, CorrelatedField
from jaxinv.fields.kriging import Kriging, build_kriging
from jaxinv.fields.product_field import ProductField
from jaxinv.priors.model import JointModel, MappedModel, Model
from jaxinv.responses.base import Chain, Response, chain
from jaxinv.responses.interpolation import Interpolate
from jaxinv.spaces.points import PointSet, convert_to_cartesian
from jaxinv.spaces.sphere import Sphere

MAX_DENSE_WEIGHTS = 2**25  # of the targets that few points predict at once: 256 MB in float64


class Prediction(eqx.Module):
    """The posterior of the continuous process at new points, without the noise of a measurement.

    Attributes:
        mean: Of shape `(m,)`; for a `ProductField`, with an axis for each factor's points.
        std: The standard deviations, with the same shape.
        std_error: The relative rms error of `std`, at most; zero if it is exact.
    """

    mean: Array
    std: Array
    std_error: Array


class _SelectPart(Response):
    name: str = eqx.field(static=True)

    def __call__(self, signal: dict[str, Array]) -> Array:
        return signal[self.name]


@dataclasses.dataclass(frozen=True)
class PredictedField:
    """The field that a prediction extends, within a prior."""

    factors: tuple[Any, ...]
    mean: Array
    selection: Chain
    """The map from the prior's signal to the field's."""

    @classmethod
    def from_prior(cls, prior: Model, part: str | None) -> "PredictedField":
        """Find the field, or raise `ValueError` if `prior`, or its entry `part`, is not one."""
        selection = chain()
        if isinstance(prior, JointModel):
            if part not in prior.parts:
                raise ValueError(f"`part` must be one of the prior's keys {list(prior.parts)}, got {part!r}.")
            prior, selection = prior.parts[part], chain(_SelectPart(part))
        if isinstance(prior, MappedModel) and prior.outer.steps == (CombineComplex(),):
            parts: Any = prior.inner.parts  # pyright: ignore
            return cls((parts["real"],), prior.outer({name: x.mean for name, x in parts.items()}), selection)
        if not isinstance(prior, CorrelatedField | ProductField):
            raise ValueError(
                f"predict needs a CorrelatedField or a ProductField as the prior, got "
                f"{type(prior).__name__}. "
                "Move any map from the prior to the likelihood, with amend."
            )
        return cls(prior.factors if isinstance(prior, ProductField) else (prior,), prior.mean, selection)

    def convert_points(self, points: Any) -> tuple[tuple[Array | None, ...], Faults]:
        """Return the offsets of the targets of each factor, and their faults."""
        groups = (points,) if len(self.factors) == 1 else points
        if not isinstance(groups, tuple) or len(groups) != len(self.factors):
            raise ValueError(
                f"points must be a tuple with an entry for each of the {len(self.factors)} factors, got "
                f"{type(points).__name__}. Pass None for a factor's own locations."
            )
        offsets, faults = zip(*map(_convert_factor_points, self.factors, groups), strict=True)
        return offsets, merge_faults(*faults)

    def split_targets(self, offsets: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """Split the targets of one field with dense weights into parts of equal size, which may overlap."""
        space = getattr(self.factors[0], "grid", None)
        targets = offsets[0]
        if offsets[1:] or targets is None or not isinstance(space, PointSet) or space.groups is not None:
            return [offsets]
        count = math.ceil(len(targets) * space.size / MAX_DENSE_WEIGHTS)
        padded = jnp.pad(targets, [(0, -len(targets) % count), (0, 0)], "edge")
        return [(part,) for part in jnp.split(padded, count)]

    def build_readout(
        self, offsets: tuple[Any, ...], signal: Any, samples: Any
    ) -> tuple[Chain, Any, Any, Array]:
        """Return the map to the targets' means, its values for `signal` and `samples`, and the residual σ."""
        kriging, *values = _krige_signals(self.factors, self.mean, offsets, self.selection, signal, samples)
        return chain(self.selection, kriging), *values


@jit_stage
def _krige_signals(
    factors: tuple[Any, ...],
    mean: Array,
    offsets: tuple[Any, ...],
    selection: Chain,
    signal: Any,
    samples: Any,
) -> tuple[Kriging, Array, Array, Array]:
    kriging = build_kriging(factors, mean, offsets)
    readout = chain(selection, kriging)
    return kriging, readout(signal), jax.vmap(readout)(samples), kriging.residual_std


def _convert_factor_points(factor: Any, points: Any) -> tuple[Array | None, Faults]:
    if points is None:
        return None, {}
    if not isinstance(factor, CorrelatedField):
        raise ValueError("A Normal factor has no coordinates, so its entry of `points` must be None.")
    space = factor.grid
    if isinstance(points, tuple) and len(points) == getattr(space, "dimension", space.ndim) > 1:
        points = _stack_columns(points)
    if isinstance(space, PointSet):
        offsets, faults = space.compute_offsets(points), {}
    else:
        response = Interpolate(space, points.points if isinstance(points, PointSet) else points)
        offsets, faults = response.offsets, response.faults()
        offsets = convert_to_cartesian(list(offsets.T), 1.0) if isinstance(space, Sphere) else offsets
    if not len(offsets):
        raise ValueError("points is empty. Pass at least one point.")
    return offsets, faults


def _stack_columns(columns: tuple[Any, ...]) -> Any:
    """Return a tuple of arrays or scalars, one for each coordinate, as rows. Nested sequences are rows."""
    if any(isinstance(x, list | tuple) for x in columns):
        return columns
    xp, convert = (jnp, jnp.asarray) if is_traced(columns) else (np, as_numpy)
    return xp.column_stack([convert(x) for x in columns])
