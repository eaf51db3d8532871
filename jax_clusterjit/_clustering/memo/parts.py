"""Builds values back from the key of a `Description`. Each ``join_`` function builds one kind of part."""

import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_clusterjit._clustering.memo import library


class Opaque(Exception):
    """A value cannot be described, or a call cannot be traced."""


class NumPyType(tuple[tuple[int, ...], np.dtype]):
    """The token of a NumPy array: its shape and dtype."""

    __slots__ = ()


class Same:
    """Stands in a key for an object by identity, and keeps it alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


def rebuild(
    key: Sequence[Any], arrays: Iterable[Any], scalars: Iterable[Any], arguments: Sequence[Any] = ()
) -> list[Any]:
    """Copies of the values that ``key`` describes, around these arrays and scalars."""
    builder = _Builder(key, arrays, scalars, arguments)
    return [builder.build(position, token) for position, token in builder.tokens]


class _Builder:
    def __init__(
        self, key: Sequence[Any], arrays: Iterable[Any], scalars: Iterable[Any], arguments: Sequence[Any]
    ) -> None:
        self._arguments = arguments
        self.tokens = enumerate(key)
        self._arrays = iter(arrays)
        self._scalars = iter(scalars)
        self._built: dict[int, Any] = {}

    def build(self, position: int, token: Any) -> Any:
        if type(token) is not tuple:
            return next(self._scalars if type(token) is type else self._arrays)
        join, count, data = token
        if join is join_again:
            return self._built[data]
        if join is join_argument:
            return self._arguments[data]
        if join is join_same:
            while count:  # Its children are in the key only to be compared.
                count += next(self.tokens)[1][1] - 1
            return data.value
        value = self._built[position] = join(data, [self.build(*next(self.tokens)) for _ in range(count)])
        return value


def fields_of(instance: Any) -> dict[str, Any]:
    """What an instance holds, read without running any code of its class."""
    state: Any = object.__getstate__(instance) or {}
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state


def set_field(instance: Any, name: str, value: Any) -> None:
    if type(getattr(type(instance), name, None)) is types.MemberDescriptorType:
        object.__setattr__(instance, name, value)
    else:
        object.__getattribute__(instance, "__dict__")[name] = value


def join_itself(data: Any, children: list[Any]) -> Any:
    return data


def join_by_id(data: int, children: list[Any]) -> Any:
    return library.pure[data]


def join_nothing(data: Any, children: list[Any]) -> None:
    """A part that is never copied."""


def join_same(data: Any, children: list[Any]) -> None:
    """A part that is used as it is."""


def join_again(data: int, children: list[Any]) -> None:
    """The part that starts at an earlier token."""


def join_argument(data: int, children: list[Any]) -> None:
    """A part of a call's arguments that is also in its result."""


def join_second(data: None, children: list[Any]) -> Any:
    return children[1]


def join_dtype(data: tuple[type, np.dtype], children: list[Any]) -> np.dtype:
    return data[1]


def join_range(data: Any, children: list[Any]) -> range:
    return range(*data)


def join_complex(data: str, children: list[Any]) -> complex:
    return complex(data)


def join_tuple(data: None, children: list[Any]) -> tuple[Any, ...]:
    return tuple(children)


def join_named_tuple(data: None, children: list[Any]) -> tuple[Any, ...]:
    return tuple.__new__(children[0], children[1:])


def join_list(data: None, children: list[Any]) -> list[Any]:
    return children


def join_dict(keys: tuple[Any, ...], children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys, children, strict=True))


def join_slice(data: None, children: list[Any]) -> slice:
    return slice(*children)


def join_method(data: None, children: list[Any]) -> types.MethodType:
    return types.MethodType(*children)


def join_partial(data: Any, children: list[Any]) -> Any:
    (kind, names), (function, args, values) = data, children
    return kind(function, *args, **dict(zip(names, values, strict=True)))


def join_instance(data: Any, children: list[Any]) -> Any:
    kind, names = data
    instance = object.__new__(kind)
    for name, child in zip(names, children, strict=True):
        set_field(instance, name, child)
    return instance


def join_function(data: Any, children: list[Any]) -> types.FunctionType:
    code, lengths = data
    if code.is_users:
        values: dict[str, Any] = {"__name__": code.module}
        for chain, length, child in zip(code.reads, lengths, children, strict=False):
            namespace = values
            for name in chain[: length - 1]:
                namespace = vars(namespace.setdefault(name, types.ModuleType(name)))
            namespace[chain[length - 1]] = child
        count, cells = len(lengths), [values.pop(name, None) for name in code.cells]
    else:
        values, count = code.globals, len(code.cells)
        cells = children[:count]
    function = types.FunctionType(code.code, values, closure=tuple(map(types.CellType, cells)))
    if len(children) > count:
        function.__defaults__, keyword_defaults, attributes = children[count]
        function.__kwdefaults__ = dict(keyword_defaults or ())
        function.__dict__.update(attributes or ())
    return function
