"""A sort becomes sorts of one array by a plain ``<``, for which XLA has a routine of its own.

For anything else it calls a compiled comparator on each pair, and moves each operand byte by byte.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.routines.short_axes import is_plain_sort, is_short_sort
from jax_clusterjit._passes.scatter.update import dtype_of, size_of


def sort_plainly(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """Lone floats are compared as they are. A key with a payload shares a word with its place."""
    if not _is_replaceable(eqn) or not any(map(context.depends_on_inputs, eqn.invars)):
        return None
    accepts = functools.partial(judge.would_accept, eqn.invars, context=context)
    if is_short_sort(eqn) and accepts(cost.libraries.sort(eqn)):  # To count is quicker still.
        return None
    for across, parts, estimate in cost.sorts.in_parts(eqn, context):
        if accepts(estimate):
            judge.record("sort_plainly", eqn)
            return Replacement(functools.partial(_sort_in_parts, eqn, across, parts), eqn.invars)
    return None


def _is_replaceable(sort: JaxprEqn) -> bool:
    if not is_plain_sort(sort) or size_of(sort.invars[0]) > np.iinfo(np.int32).max:
        return False
    return sort.params["is_stable"] if len(sort.invars) > 1 else dtype_of(sort.invars[0]).kind == "f"


def _sort_in_parts(eqn: JaxprEqn, across: int, parts: int, *operands: Array) -> Sequence[Array]:
    """A few rows at a time and in place, so that the words take little memory."""
    axis, keys, rows = eqn.params["dimension"], eqn.params["num_keys"], operands[0].shape[across] // parts

    def sort(arrays: Sequence[Array]) -> list[Array]:
        if len(arrays) == 1:
            return [_sort_floats(arrays[0], axis, eqn.params["is_stable"])]
        arrays = [*map(fence, arrays[:keys]), *arrays[keys:]]
        order = _order(arrays[:keys], axis)
        return [fence(_take(array, order, axis)) for array in arrays]

    def sort_part(number: Array, arrays: Sequence[Array]) -> list[Array]:
        start = number * rows
        results = sort([lax.dynamic_slice_in_dim(array, start, rows, across) for array in arrays])
        pairs = zip(arrays, results, strict=True)
        return [lax.dynamic_update_slice_in_dim(array, part, start, across) for array, part in pairs]

    return lax.fori_loop(0, parts, sort_part, list(operands)) if parts > 1 else sort(operands)


def _sort_floats(array: Array, axis: int, is_stable: bool) -> Array:
    """``<`` will do unless equal keys may differ in their bits: NaNs, -0.0 and flushed subnormals."""
    array = fence(array)
    is_tiny = lax.abs(array) < np.finfo(array.dtype).tiny
    is_odd = jnp.isnan(array) | (is_tiny & (_bits(array) != 0))
    has_odd = is_odd.ravel()[is_odd.argmax()]  # For ``any``, XLA would compile a tree of loops.
    as_before = functools.partial(lax.sort, dimension=axis, is_stable=is_stable)
    return lax.cond(has_odd, as_before, functools.partial(plain_sort_p.bind, axis=axis), array)


def _order(keys: Sequence[Array], axis: int) -> Array:
    """Where each element of the result comes from: a radix sort, by digits of up to 32 bits."""
    order, shape = None, keys[0].shape
    place_bits = (shape[axis] - 1).bit_length()
    for key in reversed(keys):
        word = cost.sorts.word_type(key.dtype, shape[axis])
        for shift in range(0, 8 * key.dtype.itemsize, 32):
            ranks = _rank(key if order is None else _take(key, order, axis))
            digits = (ranks >> shift if shift else ranks).astype(np.uint32)
            with jax.enable_x64(True):
                words = digits.astype(word) << place_bits | lax.broadcasted_iota(word, shape, axis)
                places = (lax.sort(words, axis) & (2**place_bits - 1)).astype(np.int32)
            order = places if order is None else _take(order, places, axis)
    assert order is not None
    return order


def _rank(key: Array) -> Array:
    """Unsigned integers that compare as ``lax.sort`` compares ``key``."""
    if key.dtype.kind in "bu":
        return key
    bits = _bits(key)
    sign = bits.dtype.type(1 << (8 * bits.dtype.itemsize - 1))
    if key.dtype.kind == "i":
        return bits ^ sign
    ranks = jnp.where(key == 0, sign, jnp.where(bits < sign, bits | sign, ~bits))
    return jnp.where(jnp.isnan(key), ~bits.dtype.type(0), ranks)


def _bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))


def _take(array: Array, order: Array, axis: int) -> Array:
    return jnp.take_along_axis(array, order, axis, mode="promise_in_bounds", wrap_negative_indices=False)


def _lower_plain_sort(_: Any, array: Any, axis: int) -> Sequence[Any]:
    sort = stablehlo.SortOp([array.type], [array], dimension=axis, is_stable=True)
    scalar = ir.RankedTensorType.get([], array.type.element_type)
    comparator = sort.comparator.blocks.append(scalar, scalar)
    with ir.InsertionPoint(comparator):
        less = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(comparator.arguments[0], comparator.arguments[1], less)])
    return sort.results


plain_sort_p = Primitive("plain_sort")
plain_sort_p.def_abstract_eval(lambda aval, axis: aval)
mlir.register_lowering(plain_sort_p, _lower_plain_sort)
