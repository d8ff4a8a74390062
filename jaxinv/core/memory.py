"""Refuse a request that cannot fit in memory, since JAX may hang on an allocation that fails."""

import jax

ALWAYS_FITS = 2**30  # bytes, below which no device is asked


def check_memory(request: str, number_count: float, remedy: str) -> None:
    """Raise `ValueError` if so many numbers of the default precision exceed the memory of all devices.

    Args:
        request: The argument and its value, which begin the message.
        number_count: A lower bound on how many numbers are held at once.
        remedy: What to do instead.
    """
    needed = number_count * jax.dtypes.canonicalize_dtype(float).itemsize
    if needed > ALWAYS_FITS and needed > (available := _get_total_memory()):
        raise ValueError(
            f"{request} needs at least {needed / 1e9:,.0f} GB of memory, "
            f"but the devices have {available / 1e9:,.0f} GB. {remedy}"
        )


def _get_total_memory() -> int:
    import psutil

    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * jax.device_count()
    return psutil.virtual_memory().total * jax.process_count()
