"""Estimates for convolutions and pooling, against a pass over the result for each shift."""

import math

import numpy as np
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import STREAM, Estimate
from jax_clusterjit._passes.scatter.geometry import Convolution, reaches_library, slides
from jax_clusterjit._passes.scatter.update import dtype_of, shape_of, size_of

_TERM = 0.015  # For each byte of a shift that is vectorised.
_SCALAR_TERM = 0.6
_TRANSPOSED = 0.8  # For each element.
_LIBRARY_CALL, _LAUNCHES = 8000.0, 3000.0
_BYTES_AT_ONCE = 1 << 21
_MAX_SHIFTS = 1 << 16  # Their offsets are a constant table.


def as_shifts(eqn: JaxprEqn, context: Context) -> Estimate:
    """A convolution as it is, or else with its channels last, against a pass for each shift."""
    conv, itemsize = Convolution.of(eqn), dtype_of(eqn.outvars[0]).itemsize
    taps, places = math.prod(conv.taps), math.prod(conv.places)
    parts = conv.batch / batch_at_once(conv, itemsize)
    if min(taps, places) == 1 or min(conv.inputs * taps, places) > _MAX_SHIFTS:
        return Estimate(1, 1)  # The first is a matrix product.
    spans = zip(conv.places, conv.place_steps, conv.taps, conv.tap_steps, strict=True)
    padded = conv.groups * conv.batch * conv.inputs * math.prod(p * s + (t - 1) * d for p, s, t, d in spans)
    after = _LAUNCHES * parts + padded * (STREAM * itemsize + _TRANSPOSED * (conv.groups * conv.inputs > 1))
    after += _TRANSPOSED * size_of(eqn.outvars[0]) * (parts > 1)
    after += (_by_places if conv.has_wide_kernel else _by_taps)(conv, itemsize)
    before = _in_library(conv)
    if not reaches_library(eqn, context):
        before = min(_in_loops(eqn), channels_last(eqn, context).after)
    # The library also copies its input, but does not pad it.
    return Estimate(before, after, (padded - size_of(eqn.invars[0])) * itemsize / parts - _BYTES_AT_ONCE)


def channels_last(eqn: JaxprEqn, context: Context) -> Estimate:
    """XLA's own loops, against transposes and the library at its slowest."""
    conv = Convolution.of(eqn)
    if reaches_library(eqn, context) or dtype_of(eqn.outvars[0]) != np.float32 or conv.splits_batch:
        return Estimate(1, math.inf)
    # The transpose of a kernel reads it in long strides.
    elements = size_of(eqn.invars[0]) + 4 * size_of(eqn.invars[1]) + size_of(eqn.outvars[0])
    slowest = _in_library(conv) * (2 if len(conv.taps) < 3 else 6)
    return Estimate(_in_loops(eqn), slowest + _TRANSPOSED * elements)


def batch_at_once(conv: Convolution, itemsize: int) -> int:
    """A divisor of the batch, for which the copies are small if any is."""
    if conv.has_wide_kernel or conv.splits_batch:
        return conv.batch
    each = max(conv.inputs * math.prod(conv.extents), conv.outputs * math.prod(conv.places))
    most = min(conv.batch, max(1, _BYTES_AT_ONCE // (conv.groups * each * itemsize)))
    return next(count for count in range(most, 0, -1) if conv.batch % count == 0)


def _in_loops(eqn: JaxprEqn) -> float:
    """They skip the padding. LLVM vectorises those of one tap, and before JAX 0.12 of a small kernel."""
    conv = Convolution.of(eqn)
    is_small = _compat.JAX_VERSION < (0, 12) and size_of(eqn.invars[1]) <= 27
    is_vectorised = is_small or (math.prod(conv.taps) == 1 and conv.inputs < 32)
    terms = conv.terms * conv.share_inside / conv.dilation
    terms *= conv.groups if conv.splits_batch else 1  # All pairs of groups.
    return terms * (0.12 if is_vectorised else 0.3)


def _in_library(conv: Convolution) -> float:
    """It packs a row for each place, skips the holes of a dilated input, and is slow in three dimensions."""
    taps, places, rank = math.prod(conv.taps), math.prod(conv.places), len(conv.taps)
    fixed = _LIBRARY_CALL + 0.012 * conv.terms / conv.dilation
    if conv.has_wide_kernel:
        # XLA makes one more dimension of groups with several channels, and then multiplies all their pairs.
        has_group_axis, each = conv.splits_batch and conv.batch * conv.outputs > 1, 0.1
        if rank + has_group_axis > 2:
            each = (2.5 + 0.7 * conv.outputs) * (conv.groups if has_group_axis else 1)
        return fixed + conv.groups * conv.inputs * taps * (5 + each * conv.batch * places)
    used = taps / conv.dilation
    packing = (20 + 0.1 * used * conv.inputs) if conv.outputs < 16 else 5
    return fixed + conv.groups * conv.batch * places * (packing + used * (0.35, 0.7, 10)[min(rank, 3) - 1])


def _by_taps(conv: Convolution, itemsize: int) -> float:
    length, step = (conv.groups, 1) if conv.has_minor_groups else (conv.places[-1], conv.place_steps[-1])
    results = conv.groups * conv.batch * conv.outputs * math.prod(conv.places)
    storing = results * (STREAM * itemsize + _TRANSPOSED * (not conv.keeps_layout))
    return conv.terms * _term(length, step, itemsize) + storing


def _by_places(conv: Convolution, itemsize: int) -> float:
    product = 0.08 * itemsize if conv.batch * conv.outputs == 1 else 3 + 0.3 * (conv.batch + conv.outputs)
    return math.prod(conv.places) * (1000 + conv.groups * conv.inputs * math.prod(conv.taps) * product)


def reduction(eqn: JaxprEqn, context: Context) -> Estimate:
    """XLA vectorises only a simple window over channels, and one that slides along an unpadded row."""
    array, result, params = eqn.invars[0], eqn.outvars[0], eqn.params
    axes, itemsize = slides(eqn, result), dtype_of(result).itemsize
    count, last = math.prod(axis.size for axis in axes), axes[-1]
    is_simple = count < 9 or sum(axis.size > 1 for axis in axes) == 1 or all(axis.is_tiling for axis in axes)
    if (is_simple and last.size == 1) or not 2 < count <= _MAX_SHIFTS:
        return Estimate(1, 1)
    if last.size == count and last.stride == 1 and not np.any(params["padding"]):
        return Estimate(1, 1)
    sides = zip(shape_of(array), params["base_dilation"], params["padding"], strict=True)
    padded = math.prod((size - 1) * dilation + 1 + low + high for size, dilation, (low, high) in sides)
    copied, terms = padded * itemsize * (padded != size_of(array)), size_of(result) * count
    after = _LAUNCHES + 2 * STREAM * copied + terms * _term(last.places, last.stride, itemsize)
    # The padded copy takes the place of an array that XLA would hold, unless that is an argument.
    is_transient = context.producer(array) or dataflow.carry_number(array, context) is not None
    # XLA skips the padding, that of the gradient of a pooled sum too.
    read = min(terms, size_of(dataflow.strip(array, frozenset({"pad"}), context)) * count)
    return Estimate(0.25 * min(last.stride, 2) * read, after, 0 if is_transient else copied)


def winners(eqn: JaxprEqn) -> Estimate:
    """XLA reduces each window with an index for each axis, and then scatters."""
    (values, array), axes = eqn.invars, slides(eqn, eqn.invars[0])
    count, itemsize = math.prod(axis.size for axis in axes), dtype_of(array).itemsize
    _, stride, places = axes[-1]
    if count > _MAX_SHIFTS:
        return Estimate(1, 1)
    # Each element of the array is passed over once for each window that could reach it.
    reaches = [-(-axis.size // axis.stride) for axis in axes]
    passed = math.prod((axis.places + n - 1) * axis.stride * n for axis, n in zip(axes, reaches, strict=True))
    searching = size_of(values) * count * _term(places, stride, itemsize)
    collecting = passed * _term(stride if stride > 1 else places, 1, itemsize)
    before = size_of(values) * (5 + count * (0.5 + sum(axis.size > 1 for axis in axes)))
    return Estimate(before, 4 * _LAUNCHES + 1.5 * searching + collecting + 0.5 * size_of(array))


def _term(length: int, step: int, itemsize: int) -> float:
    """One element of a shift, in rows of ``length`` that are read at every ``step``."""
    if length < 8 or step > 2:
        return _SCALAR_TERM
    return _TERM * itemsize * step * (1 + 8 / length)
