"""Structural fingerprints of jaxprs, parameters and arrays.

Printing a jaxpr would not do: that omits the values of constants, abbreviates, and shows addresses.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import re
import struct
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, Var

from jax_clusterjit import _compat

# Functions, made anew by each trace, that another parameter of the same equation stands for.
_REDUNDANT_PARAMS = {"custom_vjp_call": "out_trees", "reduce": "computation"}
_MAX_HASHED_BYTES = 128 << 20
_SIMPLE = {type(None), bool, int, str, bytes}
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Equal for two values only if one can run in place of the other.

    ``digest`` is the same in every process. ``objects`` holds what a digest cannot stand for, such
    as callbacks, which compare by identity.
    """

    digest: bytes
    objects: tuple[Hashable, ...] = ()
    # Whether derivatives depend on code that has not run yet, and so may differ between equal values.
    has_custom_rules: bool = dataclasses.field(default=False, compare=False)

    def __hash__(self) -> int:
        return int.from_bytes(self.digest[:7])

    def __str__(self) -> str:
        return self.digest[:8].hex()


def fingerprint(value: Any) -> Fingerprint:
    """The fingerprint of a jaxpr, an array, a type, an equation's ``params``, or a container of them.

    Names of variables and source lines do not count. Named scopes do. NumPy arrays are read afresh.
    """
    writer = _Writer()
    return Fingerprint(_digest(writer.text(value)), tuple(writer.objects), writer.has_custom_rules)


def is_keyed_by_content(array: Any) -> bool:
    """If not, a ``jax.Array`` equals only itself: it cannot be read, or is too large to hash and copy."""
    is_readable = (
        not (isinstance(array, jax.core.Tracer) or array.is_deleted()) and array.is_fully_addressable
    )
    return is_readable and array.nbytes <= _MAX_HASHED_BYTES


def array_digest(array: Any) -> bytes:
    """The digest of an array's shape, dtype and bits. That of a ``jax.Array`` is computed once."""
    known = _jax_arrays.get(id(array))
    if known:
        return known[1]
    if isinstance(array, np.ndarray):
        data = np.asarray(array, order="C")
    else:
        with jax.transfer_guard_device_to_host("allow"), jax.core.eval_context():
            is_plain = isinstance(array.dtype, np.dtype)
            data = np.asarray(array if is_plain else jax.random.key_data(array), order="C")
    hasher = hashlib.sha256(f"{_immutable_text(array.dtype)}{array.shape}".encode())
    hasher.update(data.reshape(-1).view(np.uint8).data if data.itemsize else b"")
    digest = hasher.digest()
    if isinstance(array, jax.Array):
        _jax_arrays[id(array)] = weakref.ref(array, functools.partial(_jax_arrays.pop, id(array))), digest
    return digest


_jax_arrays: dict[int, tuple[Any, bytes]] = {}
# The jaxprs that hold no array and no object, whose text therefore cannot change.
_plain_jaxprs: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_primitives: dict[str, Primitive] = {}


class _Same:
    """Compares by the identity of an object, which it keeps alive so that the id is not reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value

    def __hash__(self) -> int:
        return id(self._value)


class _Writer:
    """Spells values out as unambiguous text, and collects what has no spelling."""

    def __init__(self) -> None:
        self.objects: list[Hashable] = []
        self.has_custom_rules = False
        self._impurities = 0
        self._jaxprs: dict[Any, tuple[str, list[Hashable]]] = {}
        self._open_functions: list[Any] = []

    def text(self, value: Any) -> str:
        kind = type(value)
        return repr(value) if kind in _SIMPLE else _speller(kind)(self, value)

    def _sequence(self, values: Any) -> str:
        return f"{type(values).__name__}({','.join([self.text(value) for value in values])})"

    def _dict(self, values: dict[Any, Any]) -> str:
        items = [f"{self.text(key)}={self.text(values[key])}" for key in sorted(values, key=str)]
        return f"{{{','.join(items)}}}"

    def _set(self, values: Any) -> str:
        return f"set({','.join(sorted(map(self.text, values)))})"

    def _number(self, value: Any) -> str:
        bits = int(value) if isinstance(value, int) else struct.pack("dd", value.real, value.imag).hex()
        return f"{type(value).__name__}:{bits}"

    def _immutable(self, value: Any) -> str:
        return _immutable_text(value)

    def _jaxpr(self, closed: Any) -> str:
        if text := _plain_jaxprs.get(closed):
            return text
        if closed in self._jaxprs:
            text, objects = self._jaxprs[closed]
            self._impurities += 1
            self.objects += objects
            return text
        impurities, first_object = self._impurities, len(self.objects)
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers: dict[Var, str] = {}

        def define(variables: Iterable[Any]) -> str:
            for var in variables:
                numbers[var] = f"%{len(numbers)}"
            return " ".join([self.text(var.aval) for var in variables])

        def use(atoms: Iterable[Any]) -> str:
            return " ".join(
                [self.text((a.val, a.aval)) if isinstance(a, Literal) else numbers[a] for a in atoms]
            )

        lines = [define(jaxpr.constvars), self.text(getattr(closed, "consts", ())), define(jaxpr.invars)]
        context = None
        for eqn in jaxpr.eqns:
            if eqn.ctx is not context:
                lines.append(repr(context := eqn.ctx))
            params = eqn.params
            if redundant := _REDUNDANT_PARAMS.get(eqn.primitive.name):
                params = {**params, redundant: None}
            operation = f"{self._primitive(eqn.primitive)}{self.text(params)} {use(eqn.invars)}"
            lines.append(f"{operation} -> {define(eqn.outvars)} {str(eqn.source_info.name_stack)!r}")
        lines.append(use(jaxpr.outvars))
        text = _digest("\n".join(lines)).hex()
        self._jaxprs[closed] = text, self.objects[first_object:]
        if self._impurities == impurities:
            _plain_jaxprs[closed] = text
        return text

    def _numpy_array(self, array: Any) -> str:
        if array.dtype.hasobject:
            return self._same(array)
        self._impurities += isinstance(array, np.ndarray)
        return (
            array_digest(array).hex() if array.ndim else _immutable_text(array.dtype) + array.tobytes().hex()
        )

    def _jax_array(self, array: Any) -> str:
        if not is_keyed_by_content(array):
            return self._same(array)
        self._impurities += 1
        return array_digest(array).hex() + (self.text(array.sharding) if array.committed else "")

    def _primitive(self, primitive: Primitive) -> str:
        is_first_of_name = _primitives.setdefault(primitive.name, primitive) is primitive
        return primitive.name if is_first_of_name else primitive.name + self._same(primitive)

    def _rule(self, rule: Any) -> str:
        function, arguments = _compat.derivative_rule(rule)
        # ``defjvps`` makes a rule that closes over the function which it differentiates.
        owners = [value.fun for value in _compat.captured(function) if type(value) is jax.custom_jvp]
        author = owners[0] if owners and _compat.is_library(function) else function
        is_standard = _compat.is_standard_rule(author)
        if not is_standard:
            self.has_custom_rules = True
            self._impurities += 1
        return (_name(function) if is_standard else self._callable(function)) + self._held(tuple(arguments))

    def _callable(self, function: Any) -> str:
        """A user's function is only ever itself. The wrappers around it are made anew by each trace."""
        if any(function is other for other in self._open_functions):
            return _name(function)
        if isinstance(function, functools.partial):
            parts = (function.func, function.args, tuple(function.keywords.items()))
        elif isinstance(function, types.MethodType | types.BuiltinMethodType):
            return (
                _name(function) + self._same(function.__self__) + self._held(getattr(function, "__func__", 0))
            )
        elif isinstance(function, types.FunctionType) and _compat.is_library(function):
            cells = map(_frozen, _compat.captured(function))
            parts = (
                function.__code__.co_firstlineno,
                function.__code__.co_name,
                function.__defaults__,
                *cells,
            )
            parts += (getattr(function, "__wrapped__", None),)
        elif dataclasses.is_dataclass(type(function)) and _compat.is_library(type(function)):
            parts = tuple(getattr(function, field.name) for field in dataclasses.fields(function))  # pyright: ignore[reportArgumentType]
        else:
            return _name(function) + self._same(function)
        self._open_functions.append(function)
        text = _name(function) + self._held(parts)
        self._open_functions.pop()
        return text

    def _held(self, value: Any) -> str:
        """A value that a callback can reach, and so may change: two empty lists are not alike."""
        if isinstance(value, tuple):
            return f"{type(value).__name__}({','.join(map(self._held, value))})"
        if isinstance(value, jax.Array):  # It can be deleted.
            return self._same(value)
        is_immutable = isinstance(value, str | bytes | int | float | complex | enum.Enum | frozenset)
        if value is None or is_immutable or callable(value) or _compat.is_library(type(value)):
            return self.text(value)
        return self._same(value)

    def _object(self, value: Any) -> str:
        kind = type(value)
        if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # pyright: ignore[reportAttributeAccessIssue]
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return self._callable(kind) + self.text(fields)
        if not _compat.is_library(kind) or not isinstance(value, Hashable):
            return self._same(value)
        self._impurities += 1
        self.objects.append(value)
        return _name(kind) + repr(_ADDRESS.sub("", repr(value)))

    def _same(self, value: Any) -> str:
        self._impurities += 1
        self.objects.append(_Same(value))
        return f"<{type(value).__name__}>"


@functools.lru_cache(maxsize=1024)
def _speller(kind: type) -> Callable[[_Writer, Any], str]:
    immutable = (np.dtype, enum.Enum, jax.core.ShapedArray, jax.sharding.Mesh, jax.sharding.NamedSharding)
    for kinds, speller in [
        ((*immutable, *_compat.SPELLED_BY_REPR), _Writer._immutable),
        ((tuple, list), _Writer._sequence),
        ((Jaxpr, ClosedJaxpr), _Writer._jaxpr),
        ((np.ndarray, np.generic), _Writer._numpy_array),
        ((int, float, complex), _Writer._number),
        (dict, _Writer._dict),
        ((set, frozenset), _Writer._set),
        (_compat.WrappedFun, _Writer._rule),
        (Primitive, _Writer._primitive),
        (jax.Array, _Writer._jax_array),
        (Callable, _Writer._callable),
    ]:
        if issubclass(kind, kinds):
            return speller
    return _Writer._object


@functools.lru_cache(maxsize=4096, typed=True)
def _immutable_text(value: Any) -> str:
    if isinstance(value, jax.core.ShapedArray):
        details = value.str_short(mesh_axis_types=True)
        return f"{value.dtype}{value.shape}{value.weak_type}{details}{value.sharding.mesh}"
    if isinstance(value, jax.sharding.Mesh):
        return f"{value.abstract_mesh}{[] if value.empty else list(value.devices.flat)}"
    if isinstance(value, jax.sharding.NamedSharding):
        return f"{_immutable_text(value.mesh)}{value.spec}{value.memory_kind}"
    return repr(value)


def _frozen(value: Any) -> Any:
    """JAX never changes the containers that its own wrappers close over."""
    return tuple(value.items()) if type(value) is dict else frozenset(value) if type(value) is set else value


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
