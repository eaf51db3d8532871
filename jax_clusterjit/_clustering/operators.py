"""The operators, methods and indexing of arrays, in forms that record.

Rewritten code calls these for any operands, so each does what Python does when it is given no array.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_clusterjit._clustering import masks
from jax_clusterjit._clustering.deferral.escapes import resolve_arguments
from jax_clusterjit._clustering.deferral.lazy import Lazy, force, real
from jax_clusterjit._clustering.deferral.session import recording
from jax_clusterjit._clustering.masks import Selection
from jax_clusterjit._clustering.memo.lookup import record_call, record_flat
from jax_clusterjit._clustering.memo.tracing import Trust
from jax_clusterjit._compat import TRANSFORMING_TRACERS, ArrayImpl, IndexUpdateRef, KeyArray

_ARRAYS = frozenset({Lazy, Selection, ArrayImpl, KeyArray, *TRANSFORMING_TRACERS})
_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float, complex)

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNARY = ("neg", "pos", "invert", "abs")
METHODS = """
    all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal dot flatten max
    mean min prod ptp ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take trace
    transpose var view
""".split()  # noqa: SIM905
PROPERTIES = ("T", "mT", "real", "imag")
UPDATES = ("set", "add", "subtract", "multiply", "mul", "divide", "power", "min", "max")

_MAX_UNPACKED = 16


def run(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], trust: Trust) -> Any:
    """Records a call of a library's pure function, or else makes it."""
    session = recording()
    if session is not None:
        is_masked = session.layers.masks and Selection in map(type, args)
        result = masks.apply(session, function, args, kwargs) if is_masked else NotImplemented
        if result is NotImplemented:
            result = record_call(session, function, args, kwargs, trust)
        if result is not NotImplemented:
            return result
        if any(callable(arg) and not isinstance(arg, type) for arg in args):
            session.leave(function, args, kwargs)
    args, kwargs = resolve_arguments(args, kwargs, "an operation that cannot be traced")
    return function(*args, **kwargs)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{name}__")
    is_power = name == "pow"

    def apply(left: Any, right: Any) -> Any:
        if type(left) not in _ARRAYS and type(right) not in _ARRAYS:
            return function(left, right)
        session = recording()
        # An integer exponent is a parameter of the operation.
        if session is not None and not (is_power and type(right) is int):
            result = record_flat(session, function, (left, right))
            if result is not NotImplemented:
                return result
        if isinstance(left, _NUMERIC) and isinstance(right, _NUMERIC):
            return run(function, (left, right), {}, Trust.LIBRARY if is_power else Trust.JITTED)
        return function(real(left), real(right))

    return apply


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    function, plain = getattr(operator, f"__i{name}__"), BINARY[name]

    def apply(left: Any, right: Any) -> Any:
        kind = type(left)
        if kind in _ARRAYS or ((kind is float or kind is int) and type(right) in _ARRAYS):
            return plain(left, right)
        return function(left, real(right) if type(right) in _ARRAYS else right)

    return apply


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(value: Any) -> Any:
        if type(value) not in _ARRAYS:
            return function(value)
        session = recording()
        result = NotImplemented if session is None else record_flat(session, function, (value,))
        return run(function, (value,), {}, Trust.JITTED) if result is NotImplemented else result

    return apply


def _method(name: str) -> Callable[..., Any]:
    def function(array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    if id(counterpart := getattr(jnp, name, None)) in masks.reductions:
        masks.reductions[id(function)] = masks.reductions[id(counterpart)]
    elif id(counterpart) in masks.elementwise:
        masks.elementwise.add(id(function))
    return recorder(function, Trust.LIBRARY)


def recorder(function: Callable[..., Any], trust: Trust) -> Callable[..., Any]:
    """A library's pure ``function``, in a form that records."""

    def record(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and 0 < len(args) <= 2:
            first, last = type(args[0]), type(args[-1])
            if (first is Lazy or first is ArrayImpl) and (last is Lazy or last is ArrayImpl):
                session = recording()
                if (
                    session is not None
                    and (result := record_flat(session, function, args)) is not NotImplemented
                ):
                    return result
        return run(function, args, kwargs, trust)

    return record


def getitem(container: Any, index: Any) -> Any:
    if type(container) not in _ARRAYS:
        return container[index]
    session = recording()
    if session is not None:
        result = record_flat(session, operator.getitem, (container, index))
        if result is NotImplemented:
            result = masks.select(session, container, index)
        if result is NotImplemented and (window := _as_window(container, index)):
            result = record_call(session, jax.lax.dynamic_slice, (container, *window), {}, Trust.JITTED)
        if result is not NotImplemented:
            return result
    return run(operator.getitem, (container, index), {}, Trust.JITTED)


def _as_window(array: Any, index: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The start and size of a slice such as ``x[i : i + 32]``, whose start can then be an operand."""
    parts = index if type(index) is tuple else (index,)
    if type(array) is Selection or len(parts) > array.ndim or not all(type(part) is slice for part in parts):
        return None
    bounds = [bound for part in parts for bound in (part.start, part.stop)]
    if any(part.step is not None for part in parts) or not {int, type(None)}.issuperset(map(type, bounds)):
        return None
    if not any(part.start is not None and part.stop is not None and part.stop > 0 for part in parts):
        return None
    ranges = [
        range(size)[part]
        for part, size in zip((*parts, *[slice(None)] * array.ndim), array.shape, strict=False)
    ]
    return tuple(span.start for span in ranges), tuple(map(len, ranges))


class _At:
    """``array.at``, and with an ``index``, ``array.at[index]``."""

    __slots__ = ("array", "index")

    def __init__(self, array: Any, index: Any = None) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.array, index)


def _indexed(name: str, array: Any, index: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array.at[index], name)(*args, **kwargs)


def _at_method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name in UPDATES and len(args) == 1 and not kwargs and (session := recording()):
            result = masks.update(session, name, self.array, self.index, *args)
            if result is not NotImplemented:
                return result
        return run(_indexed, (name, self.array, self.index, *args), kwargs, Trust.LIBRARY)

    return method


def _unpack(array: Any) -> tuple[Any, ...]:
    return tuple(array)


def _iterate(array: Lazy) -> Iterator[Any]:
    if type(array) is Lazy and array.ndim and len(array) <= _MAX_UNPACKED:
        return iter(run(_unpack, (array,), {}, Trust.JITTED))
    return iter(force(array, "a loop over an array"))


def attribute(value: Any, name: str) -> Any:
    return _PROPERTY_RECORDERS[name](value) if type(value) in _ARRAYS else getattr(value, name)


def is_same(left: Any, right: Any) -> bool:
    """``left is right``, where a stand-in is the array that it stands for."""
    left, right = (x._array if isinstance(x, Lazy) and x._source is None else x for x in (left, right))
    return left is right


def stand_in(value: Any) -> Any:
    """``value``, in a form whose operators record."""
    if type(value) is not ArrayImpl:
        return value
    lazy = Lazy()
    lazy.aval, lazy._array, lazy._source = value.aval, value, None
    return lazy


class Place:
    """The ``owner`` in ``owner[key] += x`` or ``owner.name += x``. It gives the old value as a stand-in."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        _set_owner(self, owner)

    def __getitem__(self, key: Any) -> Any:
        return stand_in(_get_owner(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _get_owner(self)[key] = value

    def __getattribute__(self, name: str) -> Any:
        return stand_in(getattr(_get_owner(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_get_owner(self), name, value)


_get_owner, _set_owner = vars(Place)["owner"].__get__, vars(Place)["owner"].__set__

BINARY = {name: _binary(name) for name in (*_ARITHMETIC, *_COMPARISONS)}
IN_PLACE = {name: _in_place(name) for name in _ARITHMETIC}
UNARY = {name: _unary(getattr(operator, name)) for name in _UNARY}
_PROPERTY_RECORDERS = {name: _unary(operator.attrgetter(name)) for name in PROPERTIES}

RECORDERS: dict[int, Callable[..., Any]] = {id(abs): UNARY["abs"]}
"""By the id of a function that lives for ever, what to call in its place."""


def _reflected(apply: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply(other, self)


def _install() -> None:
    members: dict[str, Any] = {"__getitem__": getitem, "__iter__": _iterate, "at": property(_At)}
    members |= {f"__{name}__": apply for name, apply in (BINARY | UNARY).items()}
    members |= {f"__r{name}__": _reflected(BINARY[name]) for name in _ARITHMETIC}
    members |= {name: property(apply) for name, apply in _PROPERTY_RECORDERS.items()}
    for name in METHODS:
        members[name] = method = _method(name)
        RECORDERS[id(getattr(ArrayImpl, name))] = RECORDERS[id(method)] = method
    for name in filter(functools.partial(hasattr, IndexUpdateRef), (*UPDATES, "get", "apply")):
        setattr(_At, name, method := _at_method(name))
        RECORDERS[id(getattr(IndexUpdateRef, name))] = RECORDERS[id(method)] = method
    for name, member in members.items():
        setattr(Lazy, name, member)


_install()
