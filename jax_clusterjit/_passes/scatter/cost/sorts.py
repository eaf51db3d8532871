"""Estimates for XLA's sort by a comparator, against its sort of one array by ``<``."""

import math
from collections.abc import Iterator

import numpy as np
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter.cost.machine import Estimate, trips
from jax_clusterjit._passes.scatter.update import bytes_in, dtype_of, shape_of, size_of

_WORTH_COMPILING = 25_000.0  # What a call must save.
_WORTH_SEARCHING = 40.0  # For each float. The search for NaNs is wasted if it finds one.
_MAX_PARTS = 4096


def word_type(key: np.dtype, length: int) -> np.dtype:
    """For up to 32 bits of a key, and a place."""
    return np.dtype(np.uint32 if 8 * key.itemsize + (length - 1).bit_length() <= 32 else np.uint64)


def in_parts(eqn: JaxprEqn, context: Context) -> Iterator[tuple[int, int, Estimate]]:
    """Each way to share out the rows: across which axis, and in how many parts, the best first."""
    shape, size = shape_of(eqn.invars[0]), size_of(eqn.invars[0])
    rows = [1 if axis == eqn.params["dimension"] else extent for axis, extent in enumerate(shape)]
    across, scratch = rows.index(max(rows)), size * _scratch(eqn, context)
    before, after = size * _by_comparator(eqn), size * _plainly(eqn) + 5000
    if len(eqn.invars) == 1 and before < _WORTH_SEARCHING * size:
        return
    after += _WORTH_COMPILING / max(trips(context), 1)
    # XLA sorts these where they are, and the rewrite does not.
    held = sum(bytes_in(atom) for atom in eqn.invars if _may_be_overwritten(atom, context))
    extra, operands = scratch + held - _unused_keys(eqn, context), sum(map(bytes_in, eqn.invars))
    yield across, 1, Estimate(before, after, extra)
    for parts in range(2, min(rows[across], _MAX_PARTS) + 1):
        if rows[across] % parts == 0:
            yield (
                across,
                parts,
                Estimate(before, after + 2000 * parts, (scratch + 2 * operands) / parts + 1024),
            )
    # Long rows may take half as much again, which XLA's own sort of a vector allocates by itself.
    yield across, 1, Estimate(before, after, extra - operands / 2)


def _by_comparator(eqn: JaxprEqn) -> float:
    """For each element. From JAX 0.11, XLA compares one key with at most one payload without a call."""
    levels = math.log2(shape_of(eqn.invars[0])[eqn.params["dimension"]])
    if _compat.JAX_VERSION < (0, 11) or len(eqn.invars) > 2 or eqn.params["num_keys"] > 1:
        return 13.0 * levels
    return max(4.0 * levels, 8.0 * levels - 15.0 if dtype_of(eqn.invars[0]).kind == "f" else 0.0)


def _plainly(eqn: JaxprEqn) -> float:
    length = shape_of(eqn.invars[0])[eqn.params["dimension"]]
    level = 2.0 if _compat.JAX_VERSION >= (0, 12) and length >= 1024 else 3.5
    return _passes(eqn) * (level * math.log2(length) + 5.0) + 2.0 * len(eqn.invars)


def _passes(eqn: JaxprEqn) -> int:
    keys = eqn.invars[: eqn.params["num_keys"]]
    return 1 if len(eqn.invars) == 1 else sum(math.ceil(dtype_of(key).itemsize / 4) for key in keys)


def _scratch(eqn: JaxprEqn, context: Context) -> int:
    """The bytes for each element: a word, the order so far and the next, and indices that gathers share."""
    if len(eqn.invars) == 1:
        return 0
    shape, is_repeated = shape_of(eqn.invars[0]), _passes(eqn) > 1
    word = word_type(dtype_of(eqn.invars[0]), shape[eqn.params["dimension"]]).itemsize
    shares_indices = len(shape) > 1 and (is_repeated or sum(map(context.is_used, eqn.outvars)) > 1)
    return (16 if is_repeated else word) + 4 * len(shape) * shares_indices


def _unused_keys(eqn: JaxprEqn, context: Context) -> int:
    """The bytes that XLA sorts only to drop them. A lone key is dead as soon as it is packed."""
    keys = [var for var in eqn.outvars[: eqn.params["num_keys"]] if not context.is_used(var)]
    is_freed = _passes(eqn) == 1 and _may_be_overwritten(eqn.invars[0], context)
    return sum(map(bytes_in, keys)) * (1 + is_freed)


def _may_be_overwritten(atom: Atom, context: Context) -> bool:
    is_argument = context.caller is None and context.producer(atom) is None
    return context.depends_on_inputs(atom) and context.is_used_once(atom) and not is_argument
