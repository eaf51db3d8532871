"""`Lazy`: the result of an operation that was recorded, and may not have run yet.

It is no tracer. To JAX, and to any code that was not rewritten, it is an array whose use runs its cluster.
``operators.py`` adds the operators and methods that record instead.
"""

import operator
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._compat import ArrayImpl, KeyArray


class Lazy(jax.Array):
    # ``_source`` can compute ``_array``, which is its result number ``_slot``, and is None once it has.
    __slots__ = ("__weakref__", "_array", "_slot", "_source", "aval")
    __array_priority__ = 100
    __hash__ = None  # pyright: ignore[reportAssignmentType]

    _array: Any
    _slot: int
    _source: Any
    aval: Any

    if TYPE_CHECKING:

        def __init__(self) -> None: ...

    def __jax_array__(self) -> Any:
        return force(self, "an operation that was not recorded")

    def __array__(self, dtype: Any = None, context: None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(force(self, "a conversion to NumPy"), dtype, copy=copy)

    def __len__(self) -> int:
        if not self.aval.shape:
            raise TypeError("len() of unsized object")
        return self.aval.shape[0]


def force(lazy: Lazy, reason: str = "a use of its value") -> Any:
    """The array that ``lazy`` stands for. ``reason`` is why its cluster ends, if it is still open."""
    source = lazy._source
    if source is not None:
        source.materialize(lazy, reason)
    return lazy._array


def real(value: Any, reason: str = "an operation that was not recorded") -> Any:
    """``value``, or the array that it stands for."""
    return force(value, reason) if isinstance(value, Lazy) else value


def _to_python(convert: Callable[[Any], Any], formats: str, reason: str) -> Callable[..., Any]:
    """A conversion that reads a scalar in host memory in place, which takes a tenth of JAX's time."""
    readers = {np.dtype(code): struct.Struct(code).unpack for code in formats}

    def method(self: Lazy) -> Any:
        array = force(self, reason)
        read = readers.get(array.aval.dtype)
        try:
            value = read(array)[0] if read and not array.aval.shape else array
        except (BufferError, TypeError):
            value = array
        return convert(value)

    return method


def _forward(name: str, reason: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(force(self, reason), name)(*args, **kwargs)


def _forward_property(name: str) -> property:
    return property(lambda self: getattr(force(self, f"a use of .{name}"), name))


_ATTRIBUTES = {
    name for name in (*dir(ArrayImpl), *dir(KeyArray), "_impl", "_base_array") if name[:2] != "__"
} - {"aval"}
_INTEGERS = "bBhHiIlLqQ"
_NUMBERS = _INTEGERS + "?fd"
_item = _to_python(lambda value: value.item() if isinstance(value, jax.Array) else value, _NUMBERS, ".item()")
_MEMBERS: dict[str, Any] = {
    **{name: _forward_property(name) for name in _ATTRIBUTES},
    **{
        name: _forward_property(name) if isinstance(member, property) else _forward(name, f"a use of .{name}")
        for name, member in vars(jax.Array).items()
        if (callable(member) or isinstance(member, property)) and name != "__numpy_dtype__"
    },
    **{name: _forward(name, "a conversion to text") for name in ("__repr__", "__str__", "__format__")},
    **{
        name: _forward(name, "a use of its value")
        for name in ("__complex__", "__dlpack__", "__dlpack_device__", "__reduce__", "__reduce_ex__")
    },
    **{name: property(operator.attrgetter(f"aval.{name}")) for name in ("shape", "dtype", "size")},
    "ndim": property(lambda self: len(self.aval.shape)),
    "__bool__": _to_python(bool, _NUMBERS, "a branch on an array"),
    "__float__": _to_python(float, _NUMBERS, "float() of an array"),
    "__int__": _to_python(int, _NUMBERS, "int() of an array"),
    "__index__": _to_python(operator.index, _INTEGERS, "an array used as a Python index"),
    "__buffer__": lambda self, flags: memoryview(force(self, "a conversion to NumPy")),
    "item": lambda self, *index: force(self, ".item()").item(*index) if index else _item(self),
}
for _name, _member in _MEMBERS.items():
    setattr(Lazy, _name, _member)

_compat.register_stand_in(Lazy, real)
