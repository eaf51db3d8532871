"""Boolean masks at a static size, so that a new count of true entries compiles nothing.

``x[mask]`` is a `Selection`: all of ``x``, and the mask beside it. Elementwise work is done on every entry,
a reduction skips those that the mask leaves out, and any other use makes the real, shorter array.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._clustering.deferral.lazy import Lazy, force, real
from jax_clusterjit._clustering.deferral.session import Session
from jax_clusterjit._clustering.memo.lookup import record_call, record_flat
from jax_clusterjit._clustering.memo.tracing import Trust
from jax_clusterjit._compat import ArrayImpl

# The least that eager JAX spends on a mask whose count is new.
_SECONDS_PER_MASK = 0.05

# Past both of these, the oldest selection that is kept at its full size is cut down to its own.
_MAX_WAITING = 3
_MAX_WAITING_BYTES = 1 << 24
_MIN_BYTES = 1 << 16  # What a small one counts for, so that their number is bounded too.

_OPERATORS = (
    "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge neg pos invert"
)
_JNP_ELEMENTWISE = """
    abs absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh astype cbrt ceil clip conj
    conjugate copysign cos cosh deg2rad divide equal exp exp2 expm1 fabs floor floor_divide fmax fmin
    greater greater_equal hypot imag isclose isfinite isinf isnan less less_equal log log10 log1p log2
    logaddexp logical_and logical_not logical_or logical_xor maximum minimum mod multiply nan_to_num
    negative not_equal power rad2deg real reciprocal remainder rint round sign sin sinh sqrt square subtract
    tan tanh true_divide trunc
"""
_NN_ELEMENTWISE = "elu gelu leaky_relu log_sigmoid relu sigmoid silu softplus"

# By id. `operators.py` adds the methods of the same names.
elementwise = {
    id(operator.abs),
    id(jnp.where),
    *(id(getattr(operator, name)) for name in _OPERATORS.split()),
    *(id(getattr(jnp, name)) for name in _JNP_ELEMENTWISE.split()),
    *(id(getattr(jax.nn, name)) for name in _NN_ELEMENTWISE.split()),
}
reductions = {
    id(function): function
    for function in (jnp.sum, jnp.prod, jnp.mean, jnp.var, jnp.std, jnp.max, jnp.min, jnp.any, jnp.all)
}
reductions |= {id(jnp.amax): jnp.max, id(jnp.amin): jnp.min}
reductions |= {id(function): function for function in (jnp.nansum, jnp.nanmean, jnp.nanvar, jnp.nanstd)}

# On vectors, these give the same with zeros in place of the entries that are left out.
_IGNORE_ZEROS = {
    id(function) for function in (operator.matmul, jnp.dot, jnp.vdot, jnp.linalg.norm, jnp.count_nonzero)
}


class _Mask:
    """A flat mask, shared by the selections that were made with it."""

    def __init__(self, flat: Any, original: Any) -> None:
        self.flat = flat
        self.is_borrowed = flat is original
        self._original = original if isinstance(original, jax.Array) else flat
        self._count: int | None = None

    def on_host(self) -> np.ndarray:
        return np.asarray(real(self.flat, "a use of a mask's count"))

    def count(self) -> int:
        if self._count is None:
            self._count = int(np.count_nonzero(self.on_host()))
        return self._count

    def equals(self, other: _Mask) -> bool:
        return self._original is other._original or np.array_equal(self.on_host(), other.on_host())


class _Entries:
    """The source of a `Selection`: the entries of ``whole`` along ``axis`` at which ``mask`` is true."""

    def __init__(self, whole: Any, mask: _Mask, axis: int, is_borrowed: bool = False) -> None:
        self.whole, self.mask, self.axis, self.is_borrowed = whole, mask, axis, is_borrowed

    def stop_borrowing(self, copies: dict[int, Any]) -> None:
        """Copies the user's own arrays, which may be about to be donated. ``copies`` has them by id."""
        for owner, name in ((self, "whole"), (self.mask, "flat")):
            if owner.is_borrowed:
                array = real(getattr(owner, name))
                if id(array) not in copies:
                    copies[id(array)] = array, _compat.eagerly(jnp.copy, array)
                setattr(owner, name, copies[id(array)][1])
                owner.is_borrowed = False

    def materialize(self, selection: Selection, reason: str) -> None:
        whole, mask = real(self.whole, reason), self.mask.on_host()
        is_committed = whole.committed or real(self.mask.flat).committed
        if whole.weak_type or is_committed or jax.dtypes.canonicalize_dtype(whole.dtype) != whole.dtype:
            index = (slice(None),) * self.axis + (real(self.mask.flat),)
            selection._array = _compat.eagerly(operator.getitem, whole, index)
        else:
            selection._array = _compat.eagerly(
                jax.device_put, np.compress(mask, np.asarray(whole), self.axis)
            )
        selection._source = None


class Selection(Lazy):
    __slots__ = ()

    def __init__(self, session: Session, entries: _Entries) -> None:
        self._source = entries
        size = math.prod(entries.whole.shape) * entries.whole.dtype.itemsize
        waiting = [each for ref in session.selections if (each := ref()) is not None and each._source]
        if len(waiting) > _MAX_WAITING and len(waiting) * max(size, _MIN_BYTES) > _MAX_WAITING_BYTES:
            force(waiting.pop(0), "the limit on the memory that selections hold")
        session.selections = [*map(weakref.ref, waiting), weakref.ref(self)]
        session.watch(session.selections[-1:])

    @property
    def aval(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        entries = self._source
        if entries is None:
            return self._array.aval
        shape = list(entries.whole.shape)
        shape[entries.axis] = entries.mask.count()
        return entries.whole.aval.update(shape=tuple(shape))

    @property
    def dtype(self) -> Any:
        return (self._source.whole if self._source else self._array).dtype

    @property
    def ndim(self) -> int:
        return (self._source.whole if self._source else self._array).ndim


_compat.register_stand_in(Selection, force)


def _entries(value: Any) -> _Entries | None:
    return value._source if type(value) is Selection else None


def _is_mask(value: Any) -> bool:
    return type(value) in (Lazy, ArrayImpl, np.ndarray) and value.ndim > 0 and value.dtype == bool


def _split(array: Any, index: Any) -> tuple[tuple[Any, ...], Any, int] | None:
    """For one mask among slices and integers: the index with the mask's axes left whole, the mask, and
    the axis at which it lies in what that index gives."""
    if type(array) not in (Lazy, ArrayImpl) or not isinstance(array.dtype, np.dtype):
        return None
    if type(index) is not tuple:
        fits = _is_mask(index) and array.shape[: index.ndim] == index.shape and 0 not in index.shape
        return ((), index, 0) if fits else None
    parts = index
    found = [position for position, part in enumerate(parts) if _is_mask(part)]
    if len(found) != 1:
        return None
    before, mask, after = parts[: found[0]], parts[found[0]], parts[found[0] + 1 :]
    others = (*before, *after)
    if not all(type(part) in (slice, int) or part is ... for part in others):
        return None
    # NumPy moves the axes of integers and a mask to the front when a slice lies between them.
    advanced = [position for position, part in enumerate(parts) if type(part) is int or part is mask]
    spare = array.ndim - mask.ndim - sum(part is not ... for part in others)
    if spare < 0 or advanced[-1] - advanced[0] >= len(advanced):
        return None
    start = sum(spare if part is ... else 1 for part in before)
    if array.shape[start : start + mask.ndim] != mask.shape or 0 in mask.shape:
        return None
    axis = start - sum(type(part) is int for part in before)
    return (*before, *[slice(None)] * mask.ndim, *after), mask, axis


def select(session: Session, array: Any, index: Any) -> Any:
    """``array[index]``, if the index has a mask or the array is a selection."""
    if not session.layers.masks:
        return NotImplemented
    if (entries := _entries(array)) and entries.axis == 0:
        return _select_further(session, entries, index)
    parts = _split(array, index)
    if not parts:
        return NotImplemented
    region, mask, axis = parts
    session.saving += _SECONDS_PER_MASK
    if (
        not region
        and mask.ndim == 1
        and type(mask) is not np.ndarray
        and _is_plain(array)
        and _is_plain(mask)
    ):
        return Selection(session, _Entries(array, _Mask(mask, mask), 0, is_borrowed=True))
    copies = record_call(session, _flatten, (array, region, mask, str(axis)), {}, Trust.JITTED)
    if copies is NotImplemented:
        return NotImplemented
    return Selection(session, _Entries(copies[0], _Mask(copies[1], mask), axis))


def _select_further(session: Session, entries: _Entries, index: Any) -> Any:
    if (
        (inner := _entries(index))
        and index.ndim == 1
        and index.dtype == bool
        and inner.mask.equals(entries.mask)
    ):
        both = record_flat(session, operator.and_, (entries.mask.flat, inner.whole))
        return (
            both
            if both is NotImplemented
            else Selection(session, _Entries(entries.whole, _Mask(both, None), 0, entries.is_borrowed))
        )
    is_basic = type(index) is tuple and all(type(part) in (int, slice) or part is None for part in index)
    if not (is_basic and index[:1] == (slice(None),)):
        return NotImplemented
    whole = record_call(session, operator.getitem, (entries.whole, index), {}, Trust.JITTED)
    return _beside(session, whole, entries, 0)


def _beside(session: Session, whole: Any, entries: _Entries, axis: int) -> Any:
    """The selection from ``whole``, the result of an operation on ``entries``, by the same mask."""
    if whole is NotImplemented:
        return whole
    return Selection(
        session, _Entries(whole, entries.mask, axis, entries.is_borrowed and whole is entries.whole)
    )


def _is_plain(array: Any) -> bool:
    """Whether an array can be used later, anywhere, as well as now."""
    if type(array) is Lazy and array._source is not None:
        return not array._source.committed
    return not (real(array).is_deleted() or real(array).committed)


def _flatten(array: Any, region: Any, mask: Any, axis_name: str) -> tuple[Any, Any]:
    """Copies, since the user may yet donate the originals."""
    part, axis = array[region], int(axis_name)
    shape = (*part.shape[:axis], mask.size, *part.shape[axis + mask.ndim :])
    return jnp.copy(part.reshape(shape)), jnp.copy(jnp.ravel(mask))


def update(session: Session, method: str, array: Any, index: Any, value: Any) -> Any:
    """``array.at[index].method(value)``, if the index has a mask."""
    parts = session.layers.masks and _split(array, index)
    if not parts:
        return NotImplemented
    region, mask, axis = parts
    rank = array.ndim - sum(type(part) is int for part in region) - mask.ndim + 1
    entries = _entries(value)
    if entries is None:
        is_aligned = _is_uniform(value, rank, axis)
    else:
        flat = _Mask(mask.reshape(-1), mask)
        is_aligned = (value.ndim, entries.axis) == (rank, axis) and entries.mask.equals(flat)
    if not is_aligned:
        return NotImplemented
    session.saving += _SECONDS_PER_MASK
    operands = (method, array, region, mask, str(axis), entries.whole if entries else value)
    return record_call(session, _update_where, operands, {}, Trust.LIBRARY)


def _update_where(method: str, array: Any, region: Any, mask: Any, axis_name: str, value: Any) -> Any:
    old, axis = array[region], int(axis_name)
    flat = old.reshape(*old.shape[:axis], mask.size, *old.shape[axis + mask.ndim :])
    new = getattr(flat.at[...], method)(value)
    chosen = jax.lax.broadcast_in_dim(jnp.ravel(mask), flat.shape, (axis,))
    merged = jnp.where(chosen, new, flat).reshape(old.shape)
    return merged if old.shape == array.shape and _is_whole(region) else array.at[region].set(merged)


def _is_whole(region: Sequence[Any]) -> bool:
    return all(part is ... or part == slice(None) for part in region)


def _is_uniform(value: Any, rank: int, axis: int) -> bool:
    """Whether ``value`` broadcasts to an array of this rank alike for any length of ``axis``."""
    if not isinstance(value, (jax.Array, np.ndarray)):
        return value is None or isinstance(value, (int, float, complex, str, type, np.generic, np.dtype))
    position = axis - (rank - value.ndim)
    return value.ndim <= rank and (position < 0 or value.shape[position] == 1)


def apply(session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, if an argument is a selection that can stay at its static size."""
    entries = next(filter(None, map(_entries, args)), None)
    if entries is None:
        return NotImplemented
    if id(function) in reductions and _entries(args[0]):
        return _reduce(session, reductions[id(function)], entries, args[1:], kwargs)
    if id(function) in _IGNORE_ZEROS and not kwargs:
        vectors = [each for each in map(_entries, args) if each and each.whole.ndim == 1]
        if len(vectors) == len(args) and all(each.mask.equals(entries.mask) for each in vectors):
            operands = (function, entries.mask.flat, *(each.whole for each in vectors))
            return record_call(session, _zero_filled, operands, {}, Trust.LIBRARY)
    if id(function) not in elementwise or (function is jnp.where and len(args) < 3):
        return NotImplemented
    rank = entries.whole.ndim
    for value in (*args, *kwargs.values()):
        other = _entries(value)
        if other is None and not _is_uniform(value, rank, entries.axis):
            return NotImplemented
        if other and not (
            (value.ndim, other.axis) == (rank, entries.axis) and other.mask.equals(entries.mask)
        ):
            return NotImplemented
    wholes = tuple(other.whole if (other := _entries(value)) else value for value in args)
    is_flat = not kwargs and {Lazy, ArrayImpl}.issuperset(map(type, wholes))
    whole = record_flat(session, function, wholes) if is_flat else NotImplemented
    if whole is NotImplemented:
        whole = record_call(session, function, wholes, kwargs, Trust.LIBRARY)
    return _beside(session, whole, entries, entries.axis)


def _zero_filled(function: Any, mask: Any, *wholes: Any) -> Any:
    return function(*(jnp.where(mask, whole, jnp.zeros_like(whole)) for whole in wholes))


def _reduce(
    session: Session, function: Any, entries: _Entries, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    options = {"axis": args[0], **kwargs} if args else dict(kwargs)
    axis, rank = options.get("axis"), entries.whole.ndim
    axes = range(rank) if axis is None else axis if type(axis) is tuple else (axis,)
    if len(args) > 1 or (args and "axis" in kwargs) or options.keys() - {"axis", "keepdims", "dtype", "ddof"}:
        return NotImplemented
    if not all(type(number) is int and -rank <= number < rank for number in axes):
        return NotImplemented
    axes = [number % rank for number in axes]
    if entries.axis not in axes:
        whole = record_call(session, function, (entries.whole,), options, Trust.LIBRARY)
        dropped = 0 if options.get("keepdims") else sum(number < entries.axis for number in axes)
        return _beside(session, whole, entries, entries.axis - dropped)
    # The extremum of nothing is an error.
    if function in (jnp.max, jnp.min) and not (entries.whole.size and entries.mask.count()):
        return NotImplemented
    if not options and entries.axis == 0:
        return record_flat(session, _REDUCE_ALL[function], (entries.whole, entries.mask.flat))
    operands = (function, entries.whole, entries.mask.flat, str(entries.axis))
    return record_call(session, _reduce_where, operands, options, Trust.LIBRARY)


def _reduce_where(function: Any, whole: Any, mask: Any, axis_name: str, **options: Any) -> Any:
    where = jax.lax.broadcast_in_dim(mask, whole.shape, (int(axis_name),))
    if function in (jnp.max, jnp.min):
        options["initial"] = _extreme(whole.dtype, lowest=function is jnp.max)
    return function(whole, where=where, **options)


_REDUCE_ALL = {
    function: functools.partial(_reduce_where, function, axis_name="0") for function in reductions.values()
}


def _extreme(dtype: Any, lowest: bool) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max, dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        return -math.inf if lowest else math.inf
    raise TypeError(dtype)
