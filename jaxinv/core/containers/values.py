"""Read the numbers, mask and unit of any supported container."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxinv.core.containers.optional import is_instance, is_xarray
from jaxinv.core.containers.times import convert_time_object, count_days

FILL_ATTRIBUTES = ("_FillValue", "missing_value", "nodata", "nodatavals")
# The largest sparse matrix that is converted to a dense one: 4 GB in float64, a chosen memory limit.
MAX_DENSIFIED_ENTRIES = 2**29
_SCALAR_TYPES = (
    int,
    float,
    complex,
    type(None),
    np.floating,
    np.complexfloating,
    np.bool_,
    np.int64,
    np.int32,
)


class ContainerValues(NamedTuple):
    """The contents of a container, without its labels.

    Attributes:
        numbers: float64 or complex128, with NaN for what is masked or missing.
        mask: True at masked entries and fill values. It broadcasts to `numbers`.
        unit: An astropy unit, the name of another library's unit, or None.
        remainder: The rounding error of dates in `numbers`. It broadcasts to `numbers`.
    """

    numbers: np.ndarray
    mask: np.ndarray | bool = False
    unit: Any = None
    remainder: np.ndarray | float = 0.0


def read_values(x: Any, name: str) -> ContainerValues:
    """Convert the argument `name`, or raise an error that names it."""
    try:
        return _read_container(x)
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(
            f"{name} cannot be read as an array of numbers from this {type(x).__name__}: {error}"
        ) from error


def read_unitless(x: Any, name: str) -> ContainerValues:
    """Apply `read_values` to the argument `name`, and raise `ValueError` if it has a unit."""
    values = read_values(x, name)
    if values.unit is not None:
        raise ValueError(
            f"{name} in {values.unit} is ambiguous: only data and their noise level may carry a unit. Pass "
            "quantity.to_value(unit), in the unit of the data or of the grid, or in radians for an angle."
        )
    return values


def as_numpy(x: Any, name: str = "A value") -> np.ndarray:
    """Return `x` in double precision, with NaN for what is masked or missing, and times in days."""
    return read_unitless(x, name).numbers


def _read_container(x: Any) -> ContainerValues:
    if type(x) is np.ndarray or type(x) in _SCALAR_TYPES:
        return _read_array(np.asarray(x, float if x is None else None))
    if isinstance(x, list | tuple | range):
        return _read_sequence(x)
    if is_xarray(x):
        return _read_xarray(x)
    if is_instance(x, "pandas", "DataFrame"):  # each column has its own dtype
        return _stack_values([_read_container(column) for _, column in x.items()], -1)
    if is_instance(x, "pandas", "Series", "Index") or is_instance(
        x, "pandas.api.extensions", "ExtensionArray"
    ):
        return _read_pandas(x)
    if is_instance(x, "pandas.api.typing", "NAType"):
        return _read_container(None)
    if is_instance(x, "astropy.table", "Table"):
        return _stack_values([_read_container(column) for column in x.itercols()], -1)
    if is_instance(x, "astropy.nddata", "NDUncertainty"):
        raise TypeError("an uncertainty can only be a noise level. Pass it as std=.")
    if is_instance(x, "astropy.nddata", "NDData"):
        return _add_unit(_add_mask(_read_container(x.data), False if x.mask is None else x.mask), x.unit)
    if hasattr(x, "todense"):
        if math.prod(x.shape) > MAX_DENSIFIED_ENTRIES:
            raise ValueError(
                f"its shape {x.shape} is too large for a dense matrix. Only Matrix stays sparse."
            )
        return _read_array(np.asarray(x.todense()))
    if (time := convert_time_object(x)) is not x:
        return _read_container(time)
    if hasattr(x, "units") and not isinstance(x.units, str):  # a quantity of pint or unyt
        return _read_container(x.magnitude if hasattr(x, "magnitude") else np.asarray(x))._replace(
            unit=str(x.units)
        )
    # This gives the plain values of masked arrays, quantities and table columns of NumPy and astropy.
    array = np.asanyarray(x)
    return _add_unit(
        _add_mask(_read_array(np.asarray(array)), np.ma.getmask(array)), getattr(x, "unit", None)
    )


def _read_array(array: np.ndarray) -> ContainerValues:
    if array.dtype.names:
        return _stack_values([_read_array(array[name]) for name in array.dtype.names], -1)
    if array.dtype.kind in "Mm":
        days, remainder = count_days(array)
        return ContainerValues(days, remainder=remainder)
    if array.dtype.kind == "O" and array.ndim:
        return _read_sequence(array.tolist())
    numbers = np.array(array, complex if np.iscomplexobj(array) else float)
    # R writes a missing value as a signalling NaN, which would warn in each later cast.
    numbers[np.isnan(numbers)] = np.nan
    return ContainerValues(numbers)


def _read_sequence(items: Sequence[Any]) -> ContainerValues:
    """Read `items` individually unless all are scalars, since NumPy would drop their masks and units."""
    leaves = items
    while (kinds := set(map(type, leaves))) and kinds <= {list, tuple}:
        leaves = list(itertools.chain.from_iterable(leaves))
    if kinds == {np.datetime64} or all(issubclass(kind, _SCALAR_TYPES) for kind in kinds):
        array = np.array(items)
        return _read_array(array.astype(float) if array.dtype.kind == "O" else array)
    return _stack_values([_read_container(item) for item in items], 0)


def _read_pandas(x: Any) -> ContainerValues:
    import pandas as pd

    if x.dtype.kind == "M" or isinstance(x.dtype, pd.PeriodDtype):
        return _read_container(convert_time_object(pd.Index(x)))
    if hasattr(x.dtype, "na_value") and x.dtype.kind in "biuf":
        return _read_container(x.to_numpy(float, na_value=np.nan))
    values = _read_container(x.to_numpy())
    return values._replace(unit=str(x.dtype.units)) if hasattr(x.dtype, "units") else values


def _read_xarray(x: Any) -> ContainerValues:
    """Mask fill values. Reject packed values, since their attributes may remain after unpacking."""
    if x.attrs.get("scale_factor", 1) != 1 or x.attrs.get("add_offset", 0) != 0:
        raise ValueError(
            "it has the attribute scale_factor or add_offset. Unpack it with xarray.decode_cf, "
            "or remove those attributes if it is unpacked already."
        )
    values = _read_container(x.data)
    for key in filter(x.attrs.__contains__, FILL_ATTRIBUTES):
        fill = np.ravel(x.attrs[key]).astype(float)
        with np.errstate(over="ignore"):  # the attribute of a float32 array is often a float64
            values = _add_mask(values, np.isin(values.numbers, [fill, fill.astype(np.float32)]))
    return values


def _add_mask(values: ContainerValues, mask: Any) -> ContainerValues:
    mask = np.asarray(mask, bool)
    np.copyto(values.numbers, np.nan, where=mask)
    return values._replace(mask=values.mask | mask)


def _add_unit(values: ContainerValues, unit: Any) -> ContainerValues:
    has_unit = is_instance(unit, "astropy.units", "UnitBase", "FunctionUnitBase") and unit != ""
    return values._replace(unit=unit) if has_unit else values


def _stack_values(parts: list[ContainerValues], axis: int) -> ContainerValues:
    if len(units := {part.unit for part in parts}) > 1:
        raise ValueError(f"its parts have the units {sorted(map(str, units))}. Use .to_value(unit) on each.")
    numbers, mask, remainder = (
        np.stack([np.broadcast_to(getattr(part, field), part.numbers.shape) for part in parts], axis)
        for field in ("numbers", "mask", "remainder")
    )
    return ContainerValues(numbers, mask, parts[0].unit, remainder)
