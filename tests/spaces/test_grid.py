"""Argument validation of `Grid`."""

import pytest

import jaxinv as ji


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "one pixel"), ((5, -1), "Flip"), (((5, 5), (1, 2, 3)), "per axis"), (((10**6,) * 2,), "2\\^36")],
)
def test_invalid_grid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ji.Grid(*arguments)
