"""Tells, on each call, whether an argument has the contents that it had before."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._ir.fingerprint import array_digest, fingerprint


def contents_of(value: Any) -> Hashable:
    """Equal for equal contents. A NumPy array is compared with a copy, which is quicker than hashing it."""
    if not isinstance(value, np.ndarray):
        is_readable = isinstance(value, _compat.ArrayImpl) and value.is_fully_addressable
        return array_digest(value) if is_readable else fingerprint(value)
    if value.dtype.hasobject or not value.itemsize:
        return value.shape, value.dtype.str
    layout, data = (value.shape, value.strides, value.dtype), value.ravel("K").view(np.uint8).data
    known = _numpy_arrays.get(id(value))
    if known is None or known.layout != layout or not known.copy.startswith(data):
        reference = weakref.ref(value, functools.partial(_numpy_arrays.pop, id(value)))
        known = _numpy_arrays[id(value)] = _Seen(reference, layout, bytes(data), array_digest(value))
    return known.digest


class _Seen(NamedTuple):
    reference: Any
    layout: tuple[Any, ...]
    copy: bytes
    digest: bytes


_numpy_arrays: dict[int, _Seen] = {}
