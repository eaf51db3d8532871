"""Puts real arrays in the place of stand-ins that are about to leave rewritten code.

A stand-in that is missed still acts as its array, but has another type and is slower to use.
"""

import collections
import contextlib
import dataclasses
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_clusterjit._clustering.deferral.lazy import Lazy, force
from jax_clusterjit._compat import TRANSFORMING_TRACERS, ArrayImpl

_NOT_SEARCHED = TRANSFORMING_TRACERS.union(
    (ArrayImpl, np.ndarray, int, float, bool, str, bytes, type(None), types.ModuleType)
)

# A search looks at this many values, and more for each stand-in that it expects.
_EFFORT = 256


class _Search:
    """Changes containers in place, nearest first. A tuple is replaced in the container that holds it."""

    def __init__(self, reason: str, width: int, enters_objects: bool) -> None:
        self.reason = reason
        self.width = width
        self.enters_objects = enters_objects
        self.effort = 0
        self.queue: collections.deque[Any] = collections.deque()
        self._seen: set[int] = set()

    def resolve(self, value: Any) -> Any:
        self.effort += 1
        if type(value) in _NOT_SEARCHED:
            return value
        if issubclass(type(value), Lazy):
            return force(value, self.reason)
        if issubclass(type(value), tuple):
            items = {n: new for n in self._ends(value) if (new := self.resolve(value[n])) is not value[n]}
            if not items or getattr(value, "__dict__", None):
                return value
            return tuple.__new__(type(value), (items.get(n, item) for n, item in enumerate(value)))
        if id(value) not in self._seen:
            self._seen.add(id(value))
            self.queue.append(value)
        return value

    def _ends(self, sequence: Any) -> Iterable[int]:
        """Positions in a long sequence are searched near its ends, where new values go."""
        size = len(sequence)
        return (
            range(size) if size <= 2 * self.width else (*range(self.width), *range(size - self.width, size))
        )

    def enter_next(self) -> None:
        value = self.queue.popleft()
        kind = type(value)
        # Another thread may be changing the container.
        with contextlib.suppress(LookupError, RuntimeError, ValueError):
            if kind is list or kind is collections.deque:
                self._patch(value, self._ends(value))
            elif kind in (dict, collections.OrderedDict, collections.defaultdict):
                ends = itertools.islice(value, self.width), itertools.islice(reversed(value), self.width)
                self._patch(value, [*value] if len(value) <= 2 * self.width else [*ends[0], *ends[1]])
            elif kind is types.FunctionType:
                self._enter_function(value)
            elif kind is types.MethodType:
                self.resolve((value.__self__, value.__func__))
            elif (self.enters_objects or dataclasses.is_dataclass(kind)) and not issubclass(kind, type):
                self._enter_object(value)

    def _patch(self, container: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            old = container[key]
            if (new := self.resolve(old)) is not old:
                container[key] = new

    def _enter_function(self, function: types.FunctionType) -> None:
        if not self.enters_objects:
            return
        names = function.__code__.co_names
        self._patch(function.__globals__, function.__globals__.keys() & names)
        self.resolve(function.__dict__)
        for name in function.__globals__.keys() & names:
            if isinstance(owner := function.__globals__[name], (type, types.ModuleType)):
                for attribute in vars(owner).keys() & names:
                    if issubclass(type(vars(owner)[attribute]), Lazy):
                        setattr(owner, attribute, force(vars(owner)[attribute]))
        for cell in function.__closure__ or ():
            if (new := self.resolve(cell.cell_contents)) is not cell.cell_contents:
                cell.cell_contents = new

    def _enter_object(self, value: Any) -> None:
        if issubclass(type(value), BaseException):
            value.args = self.resolve(value.args)
        if type(value).__dictoffset__:
            with contextlib.suppress(AttributeError, TypeError):
                attributes = object.__getattribute__(value, "__dict__")
                self._patch(attributes, [*attributes])
        for slot in _slots(type(value)):
            with contextlib.suppress(AttributeError):
                if (new := self.resolve(slot.__get__(value))) is not slot.__get__(value):
                    slot.__set__(value, new)


def _slots(kind: type) -> Iterator[Any]:
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            yield from (slot for slot in vars(base).values() if type(slot) is types.MemberDescriptorType)


def resolve_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call of code that was not rewritten."""
    if not kwargs and _NOT_SEARCHED.issuperset(map(type, args)):
        return args, kwargs
    search = _Search(reason, _EFFORT // 8, enters_objects=False)
    args = tuple(map(search.resolve, args))
    kwargs = {name: search.resolve(value) for name, value in kwargs.items()} if kwargs else kwargs
    while search.queue and search.effort < _EFFORT:
        search.enter_next()
    return args, kwargs


def _resolve_flat(result: Any) -> Any:
    """Does quickly for the usual results what a search would."""
    kind = type(result)
    if kind is Lazy:
        return force(result)
    if kind is tuple and Lazy in map(type, result):
        return tuple([force(item) if type(item) is Lazy else item for item in result])
    if (kind is list or kind is dict) and len(result) <= _EFFORT:
        for key, item in enumerate(result) if kind is list else result.items():
            if type(item) is Lazy:
                result[key] = force(item)
    return result


def resolve_all(stand_ins: list[weakref.ref[Lazy]], results: list[Any], roots: Iterable[Any]) -> None:
    """Resolves the ``stand_ins`` that outlive a call, in its ``results`` or where ``roots`` lead."""
    results[:] = [_resolve_flat(result) for result in results]
    alive = [ref for ref in stand_ins if ref() is not None]
    if not alive:
        return
    search = _Search("the end of the function", _EFFORT + 8 * len(alive), enters_objects=True)
    results[:] = map(search.resolve, results)
    for more in (), roots:
        for root in more:
            search.resolve(root)
        limit = search.effort + 8 * search.width
        while search.effort < limit:
            while alive and alive[-1]() is None:
                alive.pop()
            if not alive:
                return
            if not search.queue:
                break
            search.enter_next()
    # What the rest hold on to is freed, and no later use has work to do.
    for ref in alive:
        if (lazy := ref()) is not None:
            force(lazy)
