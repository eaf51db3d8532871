"""Through which members a class can act, and which of them some code can reach."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jax_clusterjit._clustering.memo import library
from jax_clusterjit._clustering.memo.purity import code_of

_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})

# The attributes for which the libraries ask an object of any class.
_DUCK_TYPED = frozenset({"aval", "dtype", "init", "ndim", "shape", "sharding", "size", "update", "weak_type"})

_BOOKKEEPING = frozenset({"_abc_impl", "_field_defaults", "_is_protocol"})


@functools.lru_cache(maxsize=1024)
def is_plain_python(kind: type) -> bool:
    """Whether all the state of an instance is in its attributes."""
    if hasattr(kind, "__del__") or not (library.is_users(kind.__module__) or library.is_pure_class(kind)):
        return False
    try:
        object.__new__(kind)
    except TypeError:  # A base is written in C.
        return False
    return True


def is_plain_field(kind: type, name: str) -> bool:
    """Whether reading this attribute of an instance runs no code."""
    is_hooked = kind.__getattribute__ is not object.__getattribute__
    member = getattr(kind, name, None)
    return is_plain_python(kind) and not is_hooked and (member is None or inspect.ismemberdescriptor(member))


def is_frozen(kind: Any) -> bool:
    return "__dataclass_params__" in vars(kind) and kind.__dataclass_params__.frozen


class Reach:
    """The attributes that the user's code names. The others can be left out of a description."""

    def __init__(self) -> None:
        self.named = set(_DUCK_TYPED)
        self._omitted: set[str] = set()

    @property
    def omitted_too_much(self) -> bool:
        """Whether code that was met later names an attribute that had been left out."""
        return not self.named.isdisjoint(self._omitted)

    def note_construction(self) -> None:
        self.named |= _CONSTRUCTORS

    def fields(self, kind: type, fields: dict[str, Any]) -> dict[str, Any]:
        # A dataclass is copied and compared by code that names none of its fields.
        is_whole = dataclasses.is_dataclass(kind) or not _is_reached_by_name(kind)
        return fields if is_whole else dict(self._reached(fields.items()))

    def members(self, kind: type) -> list[Any]:
        """`members_of`, without those that no code names, directly or through other members."""
        if not _is_reached_by_name(kind):
            return members_of(kind)
        items, count = [item for base in kind.__mro__[:-1] for item in vars(base).items()], 0
        while count != len(self.named):
            count = len(self.named)
            for name, member in items:
                if name in self.named or _is_implicit(name):
                    self._follow(name, member)
        return [part for item in self._reached(items) for part in _parts_of(*item)]

    def _follow(self, name: str, member: Any) -> None:
        if type(member) is classmethod or name == "__dataclass_fields__":
            self.note_construction()
        for part in _parts_of(name, member):
            if type(part) is types.FunctionType:
                self.named |= code_of(part).attributes

    def _reached(self, items: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        reached = []
        for name, value in items:
            if name in self.named or _is_implicit(name):
                reached.append((name, value))
            else:
                self._omitted.add(name)
        return reached


def members_of(kind: type) -> list[Any]:
    """The values through which a class can act."""
    bases = [base for base in kind.__bases__ if not library.is_inert_base(base)]
    return [*bases, *(part for item in vars(kind).items() for part in _parts_of(*item))]


def _is_reached_by_name(kind: type) -> bool:
    """Whether only code that names an attribute of ``kind`` can reach it: no library knows the class."""
    return not jax.tree_util.is_tree_node(kind) and all(
        library.is_users(base.__module__)
        and vars(base).keys().isdisjoint(("__getattr__", "__getattribute__"))
        for base in kind.__mro__[:-1]
    )


def _is_implicit(name: str) -> bool:
    """Whether Python itself uses a member, with no code naming it."""
    return name.startswith("__") and name.endswith("__") and name not in _CONSTRUCTORS


def _parts_of(name: str, member: Any) -> Sequence[Any]:
    kind = type(member)
    if kind is types.FunctionType:
        return (member,)
    if kind in (staticmethod, classmethod):
        return (member.__func__,)
    if kind is property:
        return member.fget, member.fset
    if name == "__dataclass_fields__":
        factories = [field.default_factory for field in member.values()]
        return [factory for factory in factories if factory is not dataclasses.MISSING]
    is_special = name[0] == name[-1] == "_" and not (name.startswith("__") and callable(member))
    is_slot = kind is types.MemberDescriptorType or kind.__name__ == "_tuplegetter"
    return () if is_special or is_slot or name in _BOOKKEEPING else (name, member)
