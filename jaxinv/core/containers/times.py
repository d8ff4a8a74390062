"""Dates as days since 1970 (UTC), and durations as days."""

import datetime
from typing import Any

import numpy as np

from jaxinv.core.containers.optional import is_instance

DAY = np.timedelta64(1, "D")


def convert_time_object(x: Any) -> Any:
    """Return a time of the standard library, pandas or astropy as NumPy's, and anything else unchanged."""
    if is_instance(x, "pandas", "Period", "PeriodIndex"):
        x = x.to_timestamp()
    if is_instance(x, "pandas", "Timestamp", "Timedelta"):
        return x.to_numpy()
    if is_instance(x, "pandas", "DatetimeIndex"):
        return (x if x.tz is None else x.tz_convert(None)).to_numpy()
    if is_instance(x, "astropy.time", "Time"):
        return x.utc.datetime64
    if is_instance(x, "astropy.time", "TimeDelta"):
        return x.jd
    if isinstance(x, datetime.datetime) and x.tzinfo is not None:
        x = x.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(x, datetime.date):
        return np.datetime64(x) if x == x else np.nan  # pandas' NaT is a datetime
    return np.timedelta64(x) if isinstance(x, datetime.timedelta) else x


def count_days(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `times` in float64 days, and the rounding error, since a date resolves only 0.3 µs."""
    if times.dtype.kind == "m":
        return np.asarray(times / DAY), np.zeros(times.shape)
    dates = times.astype("M8[D]")
    whole_days, fraction = (dates - np.datetime64(0, "D")) / DAY, (times - dates) / DAY
    days = whole_days + fraction
    return np.asarray(days), np.asarray((whole_days - days) + fraction)
