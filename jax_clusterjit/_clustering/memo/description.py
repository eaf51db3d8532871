"""Takes apart everything that a call can reach, into a hashable key and the arrays and scalars in it.

The key is enough to build a copy of it all around other arrays. A function that runs on such a copy can
read nothing that is not in the key, and change nothing of the user's: that is what makes it safe to trace
once and to skip afterwards. Whatever could break this (a file, ``print``, a random generator) is `Opaque`.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_clusterjit import _compat
from jax_clusterjit._clustering.deferral.lazy import Lazy, real
from jax_clusterjit._clustering.deferral.plans import bits
from jax_clusterjit._clustering.memo import classes, library, parts
from jax_clusterjit._clustering.memo.library import Habit
from jax_clusterjit._clustering.memo.parts import NumPyType, Opaque, Same
from jax_clusterjit._clustering.memo.purity import Code, code_of
from jax_clusterjit._compat import ArrayImpl, KeyArray, PjitFunction, Tracer

MAX_PARTS = 4096

# Copying a larger NumPy array, to guard against a later write, would cost more than deferring saves.
_MAX_NUMPY_BYTES = 1 << 20

_ATOMS = frozenset({type(None), bool, str, bytes, type(...), type(NotImplemented)})

# How strictly a value is taken apart.
_COPIED = 0
_SHARED = 1  # The call will see the user's own object, so it must be immutable.


class Block:
    """Some of the user's statements, as a function that reads nothing but its arguments."""

    def __init__(self, function: types.FunctionType) -> None:
        self.code = code_of(function)
        self.token = (parts.join_itself, 0, function)


class Description:
    """The parts of some values, in prefix order.

    A token in ``key`` is an abstract value (for an array), a type (for a scalar), or
    ``(join, number of children, data)``, where ``join(data, children)`` builds the part.
    """

    code: Code | None = None  # The first function of the user's that was met.
    habits = 0  # Those of all the code that was met.
    has_numpy = False
    has_closure = False
    has_tracer = False
    holds_objects = False
    _reach: classes.Reach | None = None

    def __init__(self) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.scalars: list[Any] = []
        self.mutable: list[Any] = []
        self._seen: dict[tuple[int, int], tuple[int, Any]] = {}
        self._open: set[int] = set()

    def add(self, values: Iterable[Any], mode: int = _COPIED) -> Self:
        key = self.key
        for value in values:
            kind = type(value)
            if (kind is Lazy or kind is ArrayImpl) and not mode:
                key.append(value.aval)
                self.arrays.append(value)
            elif id(value) in library.pure:
                self._library(value)
            elif kind is float or (kind is int and -(2**31) <= value < 2**31):
                if mode:
                    key.append((parts.join_nothing, 0, bits(value)))
                else:
                    key.append(kind)
                    self.scalars.append(value)
            elif kind in _ATOMS:
                key.append((parts.join_itself, 0, value))
            elif len(key) > MAX_PARTS:
                raise Opaque
            elif kind is tuple:
                key.append((parts.join_tuple, len(value), None))
                self.add(value, mode)
            else:
                getattr(self, _splitter(kind))(value, mode)
        if len(key) > MAX_PARTS:
            raise Opaque
        return self

    def add_reachable(self, values: Sequence[Any]) -> Description:
        """`add`, without the attributes of plain objects that no code among the values names.

        So a model's growing history, or its method that prints, does not stand in the way of its loss.
        """
        key, arrays, scalars, mutable = map(len, (self.key, self.arrays, self.scalars, self.mutable))
        self._reach = reach = classes.Reach()
        self.add(values)
        self._reach = None
        if not reach.omitted_too_much:
            return self
        del self.key[key:], self.arrays[arrays:], self.scalars[scalars:], self.mutable[mutable:]
        self._seen = {part: seen for part, seen in self._seen.items() if seen[0] < key}
        return self.add(values)

    def copied_parts(self) -> list[Any]:
        """The functions, containers and objects of which `rebuild` makes a copy, in order."""
        return [value for (_, mode), (_, value) in self._seen.items() if not mode]

    def _array(self, value: Any, token: Any, mode: int) -> None:
        if mode:
            self.key.append((parts.join_nothing, 0, Same(value)))
        else:
            self.key.append(token)
            self.arrays.append(value)

    def _library(self, value: Any) -> None:
        self.key.append((parts.join_by_id, 0, id(value)))
        if habits := library.habits.get(id(value)):
            self.habits |= habits

    def _node(
        self, value: Any, join: Callable[..., Any], data: Any, children: Sequence[Any], mode: int
    ) -> None:
        """Adds a part whose identity matters: met a second time, it is the same part."""
        seen = self._seen.get((id(value), mode))
        if seen:
            if not mode and id(value) in self._open:
                raise Opaque
            self.key.append(
                (parts.join_same, 0, data) if join is parts.join_same else (parts.join_again, 0, seen[0])
            )
            return
        self.holds_objects |= join is parts.join_same
        self.has_closure |= join is parts.join_function and not mode
        self._seen[id(value), mode] = (len(self.key), value)
        self.key.append((join, len(children), data))
        self._open.add(id(value))
        self.add(children, mode)
        self._open.discard(id(value))

    def _container(self, value: Any, join: Any, data: Any, children: Sequence[Any], mode: int) -> None:
        if mode:
            raise Opaque
        self.mutable.append(value)
        self._node(value, join, data, children, mode)

    def _list(self, value: list[Any], mode: int) -> None:
        if len(value) > MAX_PARTS:
            raise Opaque
        self._container(value, parts.join_list, None, value, mode)

    def _dict(self, value: dict[Any, Any], mode: int) -> None:
        if len(value) > MAX_PARTS or not {str, int}.issuperset(map(type, value)):
            raise Opaque
        self._container(value, parts.join_dict, tuple(value), [*value.values()], mode)

    def _slice(self, value: slice, mode: int) -> None:
        self.key.append((parts.join_slice, 3, None))
        self.add((value.start, value.stop, value.step), mode)

    def _numpy(self, value: Any, mode: int) -> None:
        if value.dtype.kind not in "biufc" or value.nbytes > _MAX_NUMPY_BYTES or not value.dtype.isnative:
            raise Opaque
        if mode and type(value) is np.ndarray:
            raise Opaque
        if mode:
            self.key.append((parts.join_nothing, 0, (value.dtype, value.tobytes())))
            return
        value = np.asarray(value)
        if value.dtype.kind in "iu" and value.itemsize == 8 and (value.astype(np.int32) != value).any():
            raise Opaque
        self.has_numpy = True
        self._array(value, NumPyType((value.shape, value.dtype)), mode)

    def _method(self, value: types.MethodType, mode: int) -> None:
        self.key.append((parts.join_method, 2, None))
        self.add((value.__func__, value.__self__), mode)

    def _partial(self, value: Any, mode: int) -> None:
        self.key.append((parts.join_partial, 3, (type(value), tuple(value.keywords))))
        self.add((value.func, value.args, tuple(value.keywords.values())), mode)

    def _function(self, value: types.FunctionType, mode: int) -> None:
        code = code_of(value)
        if not code.is_users and library.is_pure(value):
            return self._library(value)
        if code.is_generated and mode:
            return self.key.append((parts.join_nothing, 0, None))
        if not code.may_be_pure:
            raise Opaque
        self._note(code)
        try:
            lengths, children = code.read(value)
        except (AttributeError, KeyError, ValueError):  # A name is not bound.
            raise Opaque from None
        attributes = code.is_users and value.__dict__
        if value.__defaults__ or value.__kwdefaults__ or attributes:
            children.append((value.__defaults__, _items(value.__kwdefaults__), _items(attributes)))
        self._node(value, parts.join_function, (code, lengths), children, mode)

    def _block(self, value: Block, mode: int) -> None:
        self._seen[id(value), mode] = (len(self.key), value)
        self.key.append(value.token)
        self._note(value.code)

    def _note(self, code: Code) -> None:
        self.habits |= code.habits
        if code.is_users:
            self.code = self.code or code
        if self._reach:
            self._reach.named |= code.attributes

    def _wrapper(self, value: Any, mode: int) -> None:
        """A ``jax.jit`` function or one with custom derivatives. It is called as it is."""
        if library.is_pure(value):
            return self._library(value)
        if type(value) is not PjitFunction:
            self.habits |= Habit.HAS_OWN_DERIVATIVE
            members = [member for name, member in vars(value).items() if not name.startswith("__")]
        elif _compat.only_compiles(value):
            members = [value._fun]
        else:
            raise Opaque
        self._node(value, parts.join_same, Same(value), members, _SHARED)

    def _constructor(self, value: type, mode: int) -> None:
        if self._reach and not library.is_pure(value):
            self._reach.note_construction()
        self._class(value)

    def _class(self, value: type) -> None:
        if library.is_pure(value):
            return self._library(value)
        if (id(value), _SHARED) in self._seen:
            return self._node(value, parts.join_same, Same(value), (), _SHARED)
        is_known = library.is_users(value.__module__) or library.is_pure_class(value)
        if not is_known or library.is_users(type(value).__module__):
            raise Opaque
        members = self._reach.members(value) if self._reach else classes.members_of(value)
        self._node(value, parts.join_same, Same(value), members, _SHARED)

    def _other_array(self, value: Any, mode: int) -> None:
        if type(value) is not Lazy and isinstance(value, Lazy) and value._source is not None:
            raise Opaque  # A selection, whose length is not known.
        array = real(value)
        is_tracer = type(array) in _compat.TRANSFORMING_TRACERS and not mode
        if not (is_tracer or type(array) in (ArrayImpl, KeyArray)):
            raise Opaque
        self.has_tracer |= is_tracer
        self._array(array, array.aval, mode)

    def _named_tuple(self, value: Any, mode: int) -> None:
        if getattr(value, "__dict__", None):
            raise Opaque
        self.key.append((parts.join_named_tuple, len(value) + 1, None))
        self.add((type(value), *value), mode)

    def _member(self, value: enum.Enum, mode: int) -> None:
        self._node(value, parts.join_same, Same(value), (type(value), value.value), _SHARED)

    def _instance(self, value: Any, mode: int) -> None:
        kind = type(value)
        self.key.append((parts.join_second, 2, None))
        self._class(kind)
        fields = parts.fields_of(value)
        # A library's own descriptors and settings are found in the user's classes.
        is_setting = mode and id(kind) in library.pure
        if is_setting:
            fields = {name: field for name, field in fields.items() if callable(field)}
        elif self._reach:
            fields = self._reach.fields(kind, fields)
        add = self._node if is_setting or classes.is_frozen(kind) else self._container
        add(value, parts.join_instance, (kind, tuple(fields)), [*fields.values()], mode)

    def _callable_object(self, value: Any, mode: int) -> None:
        if not library.is_pure(value):
            raise Opaque
        self._library(value)

    def _constant(self, value: Any, mode: int) -> None:
        """A value that ``==`` does not tell from all others, or an integer too large for an operand."""
        kind = type(value)
        if kind is int:
            self.key.append((parts.join_itself, 0, value))
        elif kind is complex:
            self.key.append((parts.join_complex, 0, repr(value)))
        elif kind is range:
            self.key.append((parts.join_range, 0, (value.start, value.stop, value.step)))
        elif kind is Same or kind is object:
            self.key.append((parts.join_same, 0, value if kind is Same else Same(value)))
        else:
            self.key.append((parts.join_dtype, 0, (kind, value)))


_SPLITTERS = {
    **dict.fromkeys((Same, object, int, complex, range), "_constant"),
    **dict.fromkeys((functools.partial, jax.tree_util.Partial), "_partial"),
    **dict.fromkeys((PjitFunction, jax.custom_jvp, jax.custom_vjp), "_wrapper"),
    **{Block: "_block", list: "_list", dict: "_dict", slice: "_slice", np.ndarray: "_numpy"},
    **{types.FunctionType: "_function", types.MethodType: "_method"},
}
_SPLITTERS_BY_BASE = {
    (jax.Array, Tracer, KeyArray): "_other_array",
    type: "_constructor",
    np.generic: "_numpy",
    np.dtype: "_constant",
    enum.Enum: "_member",
    tuple: "_named_tuple",
}


@functools.lru_cache(maxsize=1024)
def _splitter(kind: type) -> str:
    """The method that takes apart a value of this type."""
    if kind in _SPLITTERS:
        return _SPLITTERS[kind]
    otherwise = "_instance" if classes.is_plain_python(kind) else "_callable_object"
    return next((name for base, name in _SPLITTERS_BY_BASE.items() if issubclass(kind, base)), otherwise)


def _items(mapping: Any) -> tuple[Any, ...] | None:
    return tuple(mapping.items()) if mapping else None
