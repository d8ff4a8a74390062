"""Convert a noise level to the unit of its data."""

from typing import Any

import numpy as np

from jaxinv.core.containers.optional import is_instance
from jaxinv.core.containers.values import ContainerValues, read_unitless, read_values


def read_noise(x: Any, name: str, data_unit: Any, power: int = 1) -> ContainerValues:
    """Convert the noise level `x` to `data_unit ** power`. A bare number is in that unit already."""
    if is_instance(x, "astropy.nddata", "NDUncertainty") and power == 1:
        from astropy.nddata import StdDevUncertainty

        with np.errstate(divide="ignore"):  # an inverse variance of zero means not measured
            x = x.represent_as(StdDevUncertainty)
        values = read_values(x.array, name)._replace(unit=None if x.unit == "" else x.unit)
        return values if data_unit is None else _convert_unit(values, name, data_unit, power)
    if data_unit is None:
        return read_unitless(x, name)
    return _convert_unit(read_values(x, name), name, data_unit, power)


def _convert_unit(values: ContainerValues, name: str, data_unit: Any, power: int) -> ContainerValues:
    if values.unit is None or (power == 1 and values.unit == data_unit):
        return values
    message = f"{name} is in {values.unit}, which does not convert to the data's {data_unit}"
    message += " squared" * (power == 2) + ". Give it in that unit."
    if isinstance(values.unit, str) or isinstance(data_unit, str):
        raise ValueError(message)
    from astropy.units import UnitConversionError

    # Disable all equivalencies, since they convert values and not differences.
    try:
        factor = _get_difference_unit(values.unit).to(_get_difference_unit(data_unit) ** power, 1, None)
    except UnitConversionError as error:
        raise UnitConversionError(message) from error
    return values._replace(numbers=values.numbers * abs(factor))


def _get_difference_unit(unit: Any) -> Any:
    """Return the unit of a difference of two values: mag for ABmag, and K for degrees Celsius."""
    from astropy import units

    unit = getattr(unit, "function_unit", unit)
    difference_units = {units.deg_C: units.K, units.imperial.deg_F: units.imperial.deg_R}
    return units.CompositeUnit(
        unit.scale, [difference_units.get(base, base) for base in unit.bases], unit.powers
    )
