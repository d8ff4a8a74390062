"""The outer loop of an iterative estimator, with its progress bar."""

import sys
from collections.abc import Callable, Iterator

import jax
from jax import Array

from jaxinv.core.arrays import PyTree, is_traced
from jaxinv.core.compilation import allow_promotion, jit
from jaxinv.tracing.batching import map_sequentially


@allow_promotion()
def run_loop[T: PyTree](
    is_running: Callable[..., Array],
    step: Callable[..., T],
    state: T,
    *constants: PyTree,
    name: str = "",
    on_step: Callable[[T], None] | None = None,
) -> T:
    """Repeat `state = step(*constants, state)` while `is_running(*constants, state)`; return the last state.

    Under a transformation it is `lax.while_loop`, and the two functions must close over no arrays.
    Otherwise it is a Python loop, which can be interrupted.

    Args:
        is_running: The loop condition.
        step: The loop body.
        state: A pytree of arrays.
        constants: Further arguments of both functions.
        name: If given, a terminal on stderr shows it with the state's `.steps` and `.error`.
        on_step: Called with each new concrete state, such as to write a checkpoint.
    """
    if is_traced((constants, state, is_running(*constants, state))):
        return _run_traced_loop(is_running, step, constants, state)

    def generate_states(state: T) -> Iterator[T]:
        while is_running(*constants, state):
            yield (state := step(*constants, state))

    states, last = generate_states(state), state
    for last in _show_progress(states, name) if name and sys.stderr and sys.stderr.isatty() else states:
        if on_step:
            on_step(last)
    return last


def _show_progress[T: PyTree](states: Iterator[T], name: str) -> Iterator[T]:
    from tqdm import tqdm  # only a terminal pays for its import

    with tqdm(desc=name, unit="step") as bar:
        for state in states:
            bar.set_postfix_str(f"error {state.error:.2g} σ", refresh=False)
            bar.update(max(int(state.steps), 0) - bar.n)
            yield state


@jit(static_argnums=(0, 1))
def _run_traced_loop[T: PyTree](
    is_running: Callable[..., Array], step: Callable[..., T], constants: PyTree, state: T
) -> T:
    def run_while_loop(constants: PyTree, state: T) -> T:
        return jax.lax.while_loop(lambda s: is_running(*constants, s), lambda s: step(*constants, s), state)

    return map_sequentially(run_while_loop)(constants, state)
