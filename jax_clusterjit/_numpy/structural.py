"""Rules that move values to places that are known in advance."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_clusterjit._numpy import arrays
from jax_clusterjit._numpy.arrays import LARGE
from jax_clusterjit._numpy.table import Kernel, Op, Trait, register


def _broadcast_in_dim(op: Op, *, broadcast_dimensions: Sequence[int]) -> Kernel:
    shape, (operand, *_) = op.shape, op.operands
    sizes = dict(zip(broadcast_dimensions, operand.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    order = sorted(range(len(sizes)), key=broadcast_dimensions.__getitem__)
    if order != sorted(order):
        return lambda x: np.broadcast_to(x.transpose(order).reshape(aligned), shape)
    if aligned == shape:
        return lambda x: np.asarray(x).reshape(shape)
    if op.results[0].size > 1024:
        return lambda x: np.broadcast_to(np.asarray(x).reshape(aligned), shape)

    def fill(x: Any) -> Any:  # Quicker than making a view.
        result = np.empty(shape, x.dtype)
        result[...] = x.reshape(aligned) if x.ndim else x
        return result

    return fill


def _iota(op: Op, *, dimension: int) -> Kernel:
    aligned = [size if axis == dimension else 1 for axis, size in enumerate(op.shape)]
    counting = op.dtype if op.dtype.kind in "iu" and op.dtype.itemsize >= 4 else np.int64
    return lambda: np.broadcast_to(
        np.arange(op.shape[dimension], dtype=counting).astype(op.dtype, copy=False).reshape(aligned), op.shape
    )


def _reshape(op: Op, *, dimensions: Sequence[int] | None) -> Kernel:
    if dimensions is None or not op.operands[0].shape:
        return _to_shape(op)
    return lambda x: x.transpose(dimensions).reshape(op.shape)


def _to_shape(op: Op) -> Kernel:
    shape, rank = op.shape, len(op.operands[0].shape)
    if not rank:
        return lambda x: np.asarray(x).reshape(shape)
    return operator.methodcaller("reshape", shape) if shape else operator.itemgetter((0,) * rank)


def _slice(op: Op, *, start_indices: Any, limit_indices: Any, strides: Any) -> Kernel:
    return _view(tuple(map(slice, start_indices, limit_indices, strides or itertools.repeat(None))))


def _rev(op: Op, *, dimensions: Sequence[int]) -> Kernel:
    return _view(tuple(slice(None, None, -1 if axis in dimensions else 1) for axis in range(len(op.shape))))


def _view(index: tuple[slice, ...]) -> Kernel:
    return operator.itemgetter(index) if index else lambda x: x


def _split(op: Op, *, sizes: Sequence[int], axis: int) -> Kernel:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    parts = [(slice(None),) * axis + (slice(*edge),) for edge in edges]
    return lambda x: [x[part] for part in parts]


def _concatenate(op: Op, *, dimension: int) -> Kernel:
    if op.results[0].size < LARGE:
        return lambda *xs: np.concatenate(xs, dimension)
    return lambda *xs: np.concatenate(xs, dimension, out=arrays.empty(op.shape, xs[0].dtype))


def _stack(op: Op, *, axis: int) -> Kernel:
    if axis == 0 and op.results[0].size < LARGE:
        return lambda *xs: np.array(xs, xs[0].dtype)
    return lambda *xs: np.stack(xs, axis)


def padder(shape: Sequence[int], config: Sequence[Sequence[int]]) -> Kernel:
    """``lax.pad`` of an array of this shape, by (low, high, interior) for each axis."""
    padded, source, target = [], [], []
    for size, (low, high, interior) in zip(shape, config, strict=True):
        step = interior + 1
        padded.append(low + high + size + max(size - 1, 0) * interior)
        first = max(-(low // step), 0)
        count = max(size - first - max(-(high // step), 0), 0)
        source.append(slice(first, first + count))
        target.append(slice(low + first * step, low + (first + count) * step, step))
    result_shape, kept, place = tuple(padded), (*source, ...), (*target, ...)

    def pad(x: Any, value: Any) -> np.ndarray:
        result = arrays.empty(result_shape, x.dtype)
        result[...] = value
        result[place] = np.asarray(x)[kept]
        return result

    return pad


def _where(which: Any, no: Any, yes: Any) -> Any:
    if which.size >= LARGE and no.shape == which.shape and not which.any():  # As when no index is negative.
        return arrays.copy(no)
    return np.where(which, yes, no)


def _select_n(op: Op) -> Kernel:
    """A number out of range picks the nearest case."""
    which, *cases = op.operands
    if which.dtype.kind == "b" and len(cases) == 2:
        if which.shape:
            return _where
        if not op.shape:
            return lambda which, no, yes: yes if which else no

    def select(which: Any, first: Any, *rest: Any) -> Any:
        if not which.ndim:
            return arrays.copy((first, *rest)[min(max(int(which), 0), len(rest))])
        for number, case in enumerate(rest, 1):
            first = np.where(which >= number, case, first)
        return first if rest else arrays.copy(first)

    return select


def _identity(op: Op) -> Kernel:
    return (lambda *xs: xs) if op.eqn.primitive.multiple_results else lambda x: x


def _zeros(op: Op) -> Kernel:
    return lambda *_: np.zeros(op.shape, op.dtype)


# These only say something to the compiler or to a transformation.
_IDENTITIES = """
    copy device_put layout_constraint name optimization_barrier preduced pvary random_clone
    reduced_vary_cast relayout reshard sharding_constraint stage stop_gradient with_memory_space_constraint
    xla_metadata_value
"""
IDENTITIES = frozenset(_IDENTITIES.split())

register(dict.fromkeys(IDENTITIES, _identity), Trait.NARROW)
register(dict.fromkeys(("copy", "known_residual", "pvary", "stop_gradient"), _identity), Trait.MOVES)
register(
    {
        "broadcast_in_dim": _broadcast_in_dim,
        "reshape": _reshape,
        "rev": _rev,
        "slice": _slice,
        "split": _split,
        "squeeze": _to_shape,
        "tile": lambda op, *, reps: lambda x: np.tile(x, reps),
        "transpose": lambda op, *, permutation: operator.methodcaller("transpose", permutation),
        "unstack": lambda op, *, axis: (lambda x: list(np.moveaxis(x, axis, 0))) if axis else list,
    },
    Trait.MOVES,
)
register(
    {
        "concatenate": _concatenate,
        "pad": lambda op, *, padding_config: padder(op.operands[0].shape, padding_config),
        "stack": _stack,
    },
    Trait.MOVES | Trait.ALLOCATES,
)
register({"select_n": _select_n}, Trait.MOVES | Trait.ALLOCATES | Trait.ELEMENTWISE)
register({"iota": _iota}, Trait.EXACT_ON_INTEGERS | Trait.NARROW)
register(
    dict.fromkeys(("after_all", "create_token", "empty", "empty2", "zeros_like"), _zeros),
    Trait.ALLOCATES | Trait.NARROW,
)
register({"tie": lambda op: lambda _, y: y, "dce_sink": lambda op: lambda *_: ()}, Trait.NARROW)
