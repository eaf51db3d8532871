"""Runs one statement or expression of a loop on tracers.

Where it branches on a traced value, in a helper or in an ``a if b else c``, it is run again for each answer,
and the ways are joined. XLA computes only once what they have in common.
"""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any

from jax_clusterjit import _compat
from jax_clusterjit._clustering.loops import functions, hooks
from jax_clusterjit._clustering.loops.guesses import guessing
from jax_clusterjit._clustering.loops.heap import Heap, Place
from jax_clusterjit._clustering.loops.logs import Format, Log
from jax_clusterjit._clustering.loops.paths import Flag, Path, Variables, both, join
from jax_clusterjit._clustering.loops.scalars import truth
from jax_clusterjit._clustering.memo.parts import Opaque
from jax_clusterjit._clustering.memo.purity import is_users_function
from jax_clusterjit._clustering.source import clone

_MAX_WAYS = 8
_VALUE = ".value"


class Findings:
    """What a trace learns too late to act on. A loop is traced until it adds nothing."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.formats: dict[Log, Format] = {}
        self.numbers: dict[int, int] = {}  # Of the statements that may not be reached, by their ids.
        self.costly: set[int] = set()  # Those of them that are left to Python.
        self.is_hopeless = False

    def count(self) -> int:
        return len(self.places) + len(self.formats) + len(self.costly)


class _Choice:
    """A value whose truth is asked of ``decide``."""

    def __init__(self, decide: Any, value: Any) -> None:
        self._decide, self.value = decide, value

    def __bool__(self) -> bool:
        return self._decide(self.value)


class _Way:
    """One run of a statement. It gives these ``answers`` to the first traced tests, and true to the rest."""

    def __init__(self, answers: list[bool]) -> None:
        self.answers = answers
        self.others: list[list[bool]] = []  # The answers of the ways that part from this one.
        self.is_taken: Flag = True
        self.scopes = contextlib.ExitStack()
        self._settings = _compat.settings_key()
        self._decided: dict[int, tuple[Any, bool]] = {}

    def is_transformed(self) -> bool:
        """Inside ``grad``, ``vmap`` or ``scan``, a test or a conversion means something else."""
        return _compat.settings_key() != self._settings

    def decide(self, value: Any, condition: Any) -> bool:
        if id(value) not in self._decided:
            if len(self._decided) == len(self.answers):
                self.others.append([*self.answers, False])
                self.answers.append(True)
            answer = self.answers[len(self._decided)]
            self._decided[id(value)] = value, answer
            self.is_taken = both(self.is_taken, condition if answer else ~condition)
            if len(self.answers) >= _MAX_WAYS:
                raise Opaque
        return self._decided[id(value)][1]


class Executor:
    def __init__(
        self, reader: types.FunctionType, heap: Heap, findings: Findings, hazards: list[Any]
    ) -> None:
        self.refusals = 0  # How many ways could not be traced.
        self._heap, self._findings, self._hazards = heap, findings, hazards
        self._hooks = {
            hooks.CALLEE: self._callee,
            hooks.CHOICE: functools.partial(_Choice, self._decide),
            hooks.OWNER: heap.check_owner,
            hooks.WINDOW: functions.window,
        }
        cells = zip(reader.__code__.co_freevars, reader.__closure__ or (), strict=True)
        self._globals = reader.__globals__ | {name: cell.cell_contents for name, cell in cells} | self._hooks
        # One dictionary throughout, so that a lambda sees later assignments as it does in Python.
        self._namespace: Variables = {}

    def evaluate(self, code: types.CodeType, variables: Variables, is_guess: bool) -> Any:
        """The value of an expression that stores nothing."""
        after = self._run_each_way(code, variables, is_guess)
        if any(after[name] is not variables[name] for name in self._heap.variables()):
            raise Opaque
        return after[_VALUE]

    def execute(self, code: types.CodeType, variables: Variables, is_guess: bool) -> Variables:
        """The variables after ``code``. It ``is_guess`` if an iteration may not reach it."""
        after = self._run_each_way(code, variables, is_guess)
        return {name: value for name, value in after.items() if name != _VALUE}

    def _run_each_way(self, code: types.CodeType, variables: Variables, is_guess: bool) -> Variables:
        self._number = self._findings.numbers.setdefault(id(code), len(self._findings.numbers))
        pending, ends, hazards = [[]], [], self._hazards
        for answers in pending:
            self._way = way = _Way(answers)
            count = len(hazards)
            try:
                with way.scopes:
                    if is_guess:
                        self._start_guessing()
                    after = self._run(code, variables)
                ends.append(Path(way.is_taken, after))
                hazards[count:] = [both(way.is_taken, hazard) for hazard in hazards[count:]]
            except Exception:
                if way.is_taken is True:
                    raise
                hazards[count:] = [way.is_taken]
                self.refusals += 1
            pending += way.others
            if len(pending) > _MAX_WAYS:
                raise Opaque
        if (end := join(ends, hazards)) is None:
            raise Opaque
        return end.variables

    def _run(self, code: types.CodeType, variables: Variables) -> Variables:
        namespace = self._namespace
        namespace.clear()
        namespace.update(self._globals | variables)
        with self._heap.holding(variables):
            value = eval(code, namespace)
        names = (*variables, *(name for name in code.co_names if name not in self._globals))
        kept = {name: namespace[name] for name in names if name in namespace}
        return kept | self._heap.variables() | {_VALUE: value}

    def _start_guessing(self) -> None:
        if self._number in self._findings.costly:
            raise Opaque
        self._way.scopes.enter_context(guessing(self._number))

    def _decide(self, value: Any) -> bool:
        condition = truth(value)
        if type(condition) is bool:
            return condition
        if self._way.is_transformed():
            raise Opaque
        if self._way.is_taken is True:
            self._start_guessing()
        return self._way.decide(value, condition)

    def _callee(self, function: Any) -> Any:
        if self._way.is_transformed():
            return function
        if type(function) is types.MethodType and is_users_function(function.__func__):
            return types.MethodType(self._callee(function.__func__), function.__self__)
        if is_users_function(function) and (code := hooks.hooked_code(function)):
            return clone(function, code, function.__closure__, function.__globals__ | self._hooks)
        return functions.on_scalars(self._hazards, function)
