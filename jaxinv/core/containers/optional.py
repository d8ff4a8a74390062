"""Recognise the classes of optional libraries without importing them."""

import sys


def is_instance(x: object, module: str, *names: str) -> bool:
    """Return whether `x` is an instance of a class in `names`; False if `module` is not imported."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(x, tuple(getattr(loaded, name) for name in names))


def is_xarray(x: object) -> bool:
    """Return whether `x` is an xarray `DataArray` or `Variable`."""
    return is_instance(x, "xarray", "DataArray", "Variable")
