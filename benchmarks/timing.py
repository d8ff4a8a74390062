"""Wall-clock timers that wait for JAX."""

import itertools
import time

import jax


def time_calls(function, repeats=5, timeout=2.0):
    """Return the result, the first call's time, and the minimum later time within `timeout` seconds."""
    times = []
    while len(times) < 2 or (len(times) <= repeats and sum(times[1:]) < timeout):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return result, times[0], min(times[1:])


def time_single_call(function, *args):
    """Return the result and warm time of a function that is too slow to run twice."""
    result, _, seconds = time_compiled(function, *args, repeats=1)
    return result, seconds


def time_compiled(function, *args, repeats=10, timeout=0.5):
    """Return the result, the compile time, and the minimum run time within `timeout` seconds."""
    start = time.perf_counter()
    program, timestamps = jax.jit(function).lower(*args).compile(), [time.perf_counter()]
    while len(timestamps) <= repeats and timestamps[-1] - timestamps[0] < timeout:
        result = jax.block_until_ready(program(*args))
        timestamps.append(time.perf_counter())
    return result, timestamps[0] - start, min(b - a for a, b in itertools.pairwise(timestamps))
