"""Turns a call into an `Operation`: traced the first time that its signature is seen, then looked up."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax_clusterjit._clustering.deferral.lazy import Lazy
from jax_clusterjit._clustering.deferral.plans import RUNS_PER_COMPILE, bits, picker
from jax_clusterjit._clustering.deferral.session import Session, recording
from jax_clusterjit._clustering.memo import library
from jax_clusterjit._clustering.memo.description import Block, Description
from jax_clusterjit._clustering.memo.library import Habit
from jax_clusterjit._clustering.memo.parts import Opaque
from jax_clusterjit._clustering.memo.purity import MAX_CREDIT, MAX_FAILURES, Record
from jax_clusterjit._clustering.memo.tracing import Trust, trace_call, trace_flat
from jax_clusterjit._compat import ArrayImpl

_MAX_OPERATIONS = 8192
_MAX_VARIANTS = 32
_MAX_VARIANTS_OF_USERS_CODE = 6

_NO_SCALARS = bits([])


def record_flat(session: Session, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The quick way to record a library's function of arrays and scalars, if it returns one array.

    Like every function here that records, it returns ``NotImplemented`` if it cannot.
    """
    key: list[Any] = [id(function)]
    for value in operands:
        kind = type(value)
        if kind is Lazy or kind is ArrayImpl:
            key.append(value.aval)
        elif kind is float or (kind is int and -(2**31) <= value < 2**31):
            key.append(kind)
        else:
            return NotImplemented
    try:
        operation = session.operations[tuple(key)]
    except KeyError:
        operation = _remember(session, session.operations, tuple(key), trace_flat(function, operands))
    return session.emit(operation, operands) if operation else NotImplemented


def _remember(session: Session, table: dict[Hashable, Any], key: Hashable, entry: Any) -> Any:
    session.is_learning = True
    if len(table) >= _MAX_OPERATIONS:
        table.clear()
    table[key] = entry
    return entry


def record_call(
    session: Session,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    trust: Trust,
) -> Any:
    """Records a call of a pure ``function`` that lives for ever, with any arguments that can be described."""
    shortcut, arrays = (None, ()) if kwargs else _flat_key(function, args)
    if shortcut and (operation := session.operations.get(shortcut)):
        return session.emit(operation, arrays)
    try:
        call = Description().add_reachable((*args, *kwargs.values()) if kwargs else args)
    except (Opaque, RecursionError):
        return NotImplemented
    names = tuple(kwargs)
    family = family_of(
        session, (id(function), names), call, (), trust is not Trust.UNKNOWN and not call.has_closure
    )
    if family is None:
        return NotImplemented
    found = family.find(call) or family.learn(
        session, call, functools.partial(trace_call, function, call, names, trust)
    )
    operation, scalars = found
    if operation is None:
        return NotImplemented
    if shortcut and operation.avals and not (scalars or call.habits & Habit.SORTS_BY_TYPE):
        _remember(session, session.operations, shortcut, operation)
    operands = [*call.arrays, *scalars]
    return session.emit(operation, operands, call) if operation.avals else operation.build([], operands, call)


def _flat_key(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """For simple arguments, a key that is quicker to make than a `Description`; and the arrays."""
    key: list[Any] = [None, id(function)]
    arrays = []
    for value in args:
        kind = type(value)
        if kind is Lazy or kind is ArrayImpl:
            key.append(value.aval)
            arrays.append(value)
        elif id(value) in library.pure:
            key.append(id(value))
        elif kind is Block or kind is int or kind is str:
            key.append((value,))
        else:
            return None, arrays
    return tuple(key), arrays


def family_of(
    session: Session, name: Hashable, call: Description, varying: Sequence[int], floats_vary: bool
) -> Family | None:
    """The `Family` of a call of what is named ``name``, or None if the call must not be recorded."""
    context, habits = session.context, call.habits
    if habits & Habit.HAS_OWN_DERIVATIVE if context.is_transformed else call.has_tracer:
        return None
    if habits & Habit.SORTS_BY_TYPE and library.is_inside_flax():
        return None
    table = session.own_operations if call.holds_objects else session.operations
    key = (name, context.plain, *call.key)
    return table.get(key) or _remember(session, table, key, Family(call.scalars, varying, floats_vary))


def record_users(record: Record, call: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records a call of a user's function whole, unless that has failed too often to be worth a try."""
    session = recording() if record.failures < MAX_FAILURES else None
    if session is None or not session.layers.pure_functions:
        return NotImplemented
    result = record_call(session, operator.call, call, kwargs, Trust.UNKNOWN)
    record.failures = record.failures + 1 if result is NotImplemented else 0
    return result


def record_block(block: Block, *args: Any) -> tuple[Any, ...] | None:
    result = record_users(block.code, (block, *args), {})
    return None if result is NotImplemented else result


class Family:
    """The operations of the calls that differ only in their Python scalars.

    A scalar is a constant at first. Once it is seen to change it becomes an operand, if that is sound.
    """

    def __init__(
        self, scalars: Sequence[Any], varying: Sequence[int] = (), floats_vary: bool = False
    ) -> None:
        self._first = list(scalars)
        self._untried = {n for n, scalar in enumerate(scalars) if floats_vary and type(scalar) is float}
        self._rigid: set[int] = set()
        self._use(set(varying))

    def _use(self, varying: set[int]) -> tuple[set[int], Any, Any, dict[bytes, Any]]:
        constant = [n for n in range(len(self._first)) if n not in varying]
        # One attribute, so that another thread never sees half of a change.
        self._state = state = (varying, picker(sorted(varying)), picker(constant), {})
        return state

    def find(self, call: Description) -> tuple[Any, Sequence[Any]] | None:
        """The operation, or None if the call cannot be traced, and the scalars that are its operands."""
        _, operands, constants, variants = self._state
        if call.code and call.code.credit < MAX_CREDIT:
            call.code.credit += 1 / RUNS_PER_COMPILE
        operation = variants.get(bits(constants(call.scalars)) if call.scalars else _NO_SCALARS, False)
        return None if operation is False else (operation, operands(call.scalars))

    def learn(
        self, session: Session, call: Description, trace: Callable[[list[int]], Any]
    ) -> tuple[Any, Sequence[Any]]:
        """`find`, for a call that is new. ``trace(positions)`` traces with these scalars as operands."""
        varying, operands, constants, variants = self._state
        scalars = call.scalars
        if len(variants) >= (_MAX_VARIANTS_OF_USERS_CODE if call.code else _MAX_VARIANTS) or (
            call.code and call.code.credit < 1
        ):
            return None, ()
        if call.code and not session.is_observing:
            call.code.credit -= 1
        session.is_learning = True
        changed = {n for n, scalar in enumerate(scalars) if bits(scalar) != bits(self._first[n])}
        changed = (changed | self._untried) - varying - self._rigid
        floats = {n for n in changed if type(scalars[n]) is float}
        self._rigid |= changed
        for added in filter(None, (changed, floats) if floats != changed else (changed,)):
            if operation := trace(sorted(varying | added)):
                varying, operands, constants, variants = self._use(varying | added)
                break
        else:
            operation = trace(sorted(varying))
        variants[bits(constants(scalars))] = operation
        return operation, operands(scalars)
