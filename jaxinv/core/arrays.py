"""Convert users' values to floating-point JAX arrays, and pytrees to flat real vectors."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxinv.core.containers.values import as_numpy

type PyTree = Any

matmul: Callable[[ArrayLike, ArrayLike], Array] = jax.tree_util.Partial(jnp.matmul, precision="highest")
"""`a @ b` at full precision: accelerators otherwise round float32 factors to 10 bits or fewer."""

_transfer_scalar = jax.jit(lambda x: jnp.asarray(x))  # 20 µs, where `jax.device_put` takes 100


def is_traced(tree: PyTree) -> bool:
    """Whether any value in `tree` is known only inside a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_eager(tree: PyTree) -> bool:
    """Whether a compiled function of `tree` gives concrete results, which inside `jit` none does."""
    return not is_traced((tree, _transfer_scalar(np.zeros(()))))


def is_jax_value(x: Any) -> bool:
    """Whether `x` is a JAX array, or a list or a sparse matrix that holds traced ones."""
    return isinstance(x, jax.Array) or is_traced(x)


def as_array(x: Any, name: str = "A value") -> Array:
    """Return the argument `name` as a real or complex JAX array of the default precision; see `as_numpy`."""
    if not is_jax_value(x):
        return transfer_to_device(as_numpy(x, name))
    x = x if isinstance(x, jax.Array) else x.todense() if hasattr(x, "todense") else jnp.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(complex if jnp.iscomplexobj(x) else float)
    return x if x.dtype == dtype and not x.weak_type else jax.lax.convert_element_type(x, dtype)


def transfer_to_device(values: np.ndarray) -> Array:
    """Return float64 or complex128 `values`, which nothing else may modify, in the default precision."""
    return as_array(jax.device_put(values) if values.ndim else _transfer_scalar(values))


def get_shapes(tree: PyTree) -> PyTree:
    """Return the `ShapeDtypeStruct` of each array in `tree`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def get_shape_tuples(tree: PyTree) -> PyTree:
    """Return the `shape` of each array in `tree`, for comparisons and error messages."""
    return jax.tree.map(lambda x: x.shape, tree)


def select_tree[T: PyTree](condition: ArrayLike, if_true: T, if_false: T) -> T:
    """Apply `jnp.where` to each pair of leaves."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def infer_shapes(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `jax.eval_shape(function, *args)`, also for a module, which that would try to hash."""
    return jax.eval_shape(lambda *args: function(*args), *args)


def make_zeros(shapes: PyTree) -> PyTree:
    """Return an array of zeros for each array or `ShapeDtypeStruct` in `shapes`."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def count_reals(shapes: PyTree) -> int:
    """Return the length of `flatten` of a pytree with these shapes."""
    return sum(math.prod(x.shape) * (1 + jnp.iscomplexobj(x)) for x in jax.tree.leaves(shapes))


def flatten(tree: PyTree) -> Array:
    """Return one real vector. A complex entry gives two, times √2, which preserves a unit variance."""
    parts = []
    for x in jax.tree.leaves(tree):
        parts += [math.sqrt(2) * x.real, math.sqrt(2) * x.imag] if jnp.iscomplexobj(x) else [x]
    return jnp.concatenate([part.ravel() for part in parts])


def unflatten(shapes: PyTree, vector: Array) -> PyTree:
    """Invert `flatten`."""
    leaves, structure = jax.tree.flatten(shapes)
    pieces = jnp.split(vector, np.cumsum([count_reals(leaf) for leaf in leaves])[:-1])

    def restore(piece: Array, leaf: jax.ShapeDtypeStruct) -> Array:
        if jnp.iscomplexobj(leaf):
            piece = jax.lax.complex(*jnp.split(piece / math.sqrt(2), 2))
        return piece.reshape(leaf.shape).astype(leaf.dtype)

    return structure.unflatten(map(restore, pieces, leaves))


def safe_sqrt(x: Array) -> Array:
    """Return `sqrt(max(x, 0))`, with a zero derivative at zero. NaN stays NaN."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def compute_scale(x: Array, axis: int | None = None) -> Array:
    """Return the largest `|x|`, or 1 if that is zero, with no derivative: a factor that removes units."""
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(x)), axis, initial=0, keepdims=axis is not None)
    return jnp.where(largest > 0, largest, 1)


def norm(x: Array, axis: int | None = None) -> Array:
    """Return the Euclidean norm, with no overflow in extreme units and a zero derivative at zero."""
    unit = compute_scale(x, axis)
    x = x / unit
    return jnp.squeeze(unit, axis) * safe_sqrt(jnp.sum((x * x.conj()).real, axis))


def is_broadcastable(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether an array of `shape` broadcasts to `target` without enlarging it."""
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, other) for size, other in sizes)


def reshape_along_axis(vector: Any, axis: int, ndim: int) -> Any:
    """Reshape `vector` to broadcast along one of `ndim` axes."""
    return vector.reshape((-1,) + (1,) * (ndim - axis - 1))


def contract_axis(x: Array, matrix: Any, axis: int) -> Array:
    """Apply `matrix` along one axis of `x`."""
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision="highest"), -1, axis)


def join_arrays(first: Array, second: Array, axis: int) -> Array:
    """Concatenate along `axis`, as a sum of padded arrays. Unlike `concatenate`, that fuses on a CPU."""
    widths = np.zeros((2, first.ndim, 2), int)
    widths[0, axis, 1], widths[1, axis, 0] = second.shape[axis], first.shape[axis]
    zero = np.zeros((), first.dtype)
    pad_first, pad_second = ([(low, high, 0) for low, high in part] for part in widths.tolist())
    return jax.lax.pad(first, zero, pad_first) + jax.lax.pad(second, zero, pad_second)
