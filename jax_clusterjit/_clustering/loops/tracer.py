"""Runs the tree of a loop on tracers.

Both sides of an ``if`` on a traced value are run and their variables selected, which is safe because
nothing here has an effect. Whatever cannot be done that way sets ``exits``, and Python takes the iteration.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit import _compat
from jax_clusterjit._clustering.loops import scalars
from jax_clusterjit._clustering.loops.execution import Executor, Findings
from jax_clusterjit._clustering.loops.heap import Heap
from jax_clusterjit._clustering.loops.logs import Format, Log
from jax_clusterjit._clustering.loops.paths import Flag, Path, Variables, both, either, flatten, join, negate
from jax_clusterjit._clustering.loops.rows import traced_item
from jax_clusterjit._clustering.loops.scalars import Range, Scalar, number_of, wide
from jax_clusterjit._clustering.loops.syntax import ITEM, Append, Exit, If, Logic, Loop, Test
from jax_clusterjit._clustering.memo.copies import Traced
from jax_clusterjit._clustering.memo.parts import Opaque, rebuild
from jax_clusterjit._clustering.memo.tracing import MAX_EQUATIONS

# XLA cannot be interrupted, so a loop comes back to Python after this many iterations.
MAX_TRIPS = 1 << 14
_MAX_UNROLLED = 16


class Rolled(NamedTuple):
    variables: Variables
    trips: Any
    is_running: Flag  # It stopped short, for Python to go on.


class LoopTracer:
    def __init__(
        self, reader: types.FunctionType, heap: Heap, findings: Findings, hazards: list[Any]
    ) -> None:
        self.hazards = hazards
        self.buffers = {log: form.buffers() for log, form in findings.formats.items()}
        self._heap, self._findings = heap, findings
        self._log_starts: dict[Log, Any] = {}
        self._reader = reader
        self._executor = Executor(reader, heap, findings, hazards)
        self._exits: Flag = False
        self._branches = 0  # How many branches on traced values are open.
        self._breaks: list[Path] = []
        self._continues: list[Path] = []
        self._counters = itertools.count()

    @property
    def refusals(self) -> int:
        return self._executor.refusals

    def run(
        self, loop: Loop, variables: Variables, lengths: dict[Log, Any], span: Range | None, source: Any
    ) -> Rolled:
        """The outermost loop, from the start of an iteration. ``lengths`` are those of its logs."""
        self._log_starts = lengths
        variables = variables | self._heap.variables() | {log.length: n for log, n in lengths.items()}
        counted = span and _Counted(span, source, next(self._counters))
        path = Path(True, variables | (counted.start() if counted else {}))
        enters = self._enters(loop, counted, path)
        self._note_hazards(True)
        if self._exits is True:
            raise Opaque
        rolled = self._roll(
            loop, counted, path.variables, both(enters, negate(self._exits)), is_outermost=True
        )
        return rolled._replace(is_running=either(rolled.is_running, self._exits))

    # Statements

    def _block(self, block: Sequence[Any], path: Path | None) -> Path | None:
        """The path at the end of ``block``, or None if none gets there."""
        for statement in block:
            if path is None:
                break
            is_taken = path.is_taken
            try:
                path = self._statement(statement, path)
            except Exception:
                if is_taken is True:
                    raise
                self._exits, path = either(self._exits, is_taken), None
                self._executor.refusals += 1
                self.hazards.clear()
            self._note_hazards(is_taken)
        return path

    def _note_hazards(self, is_taken: Flag) -> None:
        self._exits = either(self._exits, both(is_taken, functools.reduce(either, self.hazards, False)))
        self.hazards.clear()

    def _evaluate(self, code: types.CodeType, variables: Variables) -> Any:
        return self._executor.evaluate(code, variables, self._is_guessing())

    def _is_guessing(self) -> bool:
        return bool(self._branches or self._continues)

    def _statement(self, statement: Any, path: Path) -> Path | None:
        match statement:
            case types.CodeType():
                variables = self._executor.execute(statement, path.variables, self._is_guessing())
                return Path(path.is_taken, variables)
            case If():
                return self._if(statement, path)
            case Loop():
                return self._loop(statement, path)
            case Append(log, value):
                return self._append(log, self._evaluate(value, path.variables), path)
            case ast.Break():
                return self._breaks.append(path)
            case ast.Continue():
                return self._continues.append(path)
            case Exit():
                raise Opaque
        return path

    def _test(self, test: Test, variables: Variables) -> Flag:
        if not isinstance(test, Logic):
            return scalars.truth(self._evaluate(test, variables))
        if test.operator is ast.Not:
            return negate(self._test(test.operands[0], variables))
        is_and = test.operator is ast.And
        result: Flag = is_and
        for operand in test.operands:
            result = (both if is_and else either)(result, self._test(operand, variables))
            if result is (not is_and):
                break
        return result

    def _if(self, statement: If, path: Path) -> Path | None:
        condition = self._test(statement.test, path.variables)
        self._note_hazards(path.is_taken)
        if type(condition) is bool:
            return self._block(statement.body if condition else statement.orelse, path)
        sides = ((statement.body, condition), (statement.orelse, ~condition))
        self._branches += 1
        ends = [self._block(block, Path(both(path.is_taken, flag), path.variables)) for block, flag in sides]
        self._branches -= 1
        return join([end for end in ends if end], self.hazards)

    def _append(self, log: Log, value: Any, path: Path) -> Path:
        entry = flatten([value], self.hazards)
        form = self._findings.formats.setdefault(log, Format.of(entry))
        if form.key != entry.key:
            raise Opaque
        length = path.variables[log.length]
        if log in self.buffers:
            position = length - self._log_starts[log]
            self.hazards.append(scalars.truth(position >= form.capacity))
            written = form.write(self.buffers[log], entry, position.number, path.is_taken)
            self.buffers = self.buffers | {log: written}
        return Path(path.is_taken, path.variables | {log.length: length + 1})

    # Loops

    def _loop(self, loop: Loop, path: Path) -> Path | None:
        counted = None
        if loop.iterable is not None:
            items = self._evaluate(loop.iterable, path.variables)
            self._note_hazards(path.is_taken)
            if type(items) is range and (len(items) > _MAX_UNROLLED or loop.can_break):
                items = Range(items.start, items.stop, items.step)
            source = None
            if isinstance(items, jax.Array) and (len(items) > _MAX_UNROLLED or loop.can_break):
                items, source = Range(0, len(items), 1), items
            if type(items) is not Range:
                return self._unroll(loop, list(itertools.islice(items, _MAX_UNROLLED + 1)), path)
            counted = _Counted(items, source, next(self._counters))
            path = Path(path.is_taken, path.variables | counted.start())
        enters = both(path.is_taken, self._enters(loop, counted, path))
        self._note_hazards(path.is_taken)
        if enters is False:
            return path
        try:
            return self._nested(loop, counted, path, enters)
        except Exception:
            # A variable may get its first value, or its lasting type, in the first iteration.
            after, goes_on = self._iterate(loop, counted, Path(enters, path.variables))
            skipped = [] if enters is path.is_taken else [path]
            joined: Any = join([Path(enters, after), *skipped], self.hazards)
            return self._nested(loop, counted, Path(path.is_taken, joined.variables), goes_on)

    def _nested(self, loop: Loop, counted: _Counted | None, path: Path, enters: Flag) -> Path:
        rolled = self._roll(
            loop, counted, path.variables, both(enters, negate(self._exits)), is_outermost=False
        )
        self._exits = either(self._exits, rolled.is_running)
        return Path(path.is_taken, rolled.variables)

    def _unroll(self, loop: Loop, items: Sequence[Any], path: Path) -> Path:
        if len(items) > _MAX_UNROLLED or loop.can_break:
            raise Opaque
        for item in items:
            after, _ = self._iterate(loop, None, Path(path.is_taken, path.variables | {ITEM: item}))
            path = Path(path.is_taken, after)
        return path

    def _carried(self, loop: Loop) -> list[str]:
        return [*loop.carried, *self._heap.variables(), *(log.length for log in self._log_starts)]

    def _enters(self, loop: Loop, counted: _Counted | None, path: Path) -> Flag:
        if counted:
            return counted.has_next(path.variables)
        return loop.test is None or self._test(loop.test, path.variables)

    @contextlib.contextmanager
    def _own_jumps(self) -> Iterator[None]:
        outer, self._breaks, self._continues = (self._breaks, self._continues), [], []
        try:
            yield
        finally:
            self._breaks, self._continues = outer

    def _iterate(self, loop: Loop, counted: _Counted | None, path: Path) -> tuple[Variables, Flag]:
        """The variables after one iteration and the next one's test, and whether that one is to run."""
        if counted:
            path = Path(path.is_taken, path.variables | counted.take(path.variables))
        with self._own_jumps():
            end = self._block(loop.body, path)
            continues, breaks = self._continues, self._breaks
        end = self._absorb(loop, end, continues)
        goes_on = both(end.is_taken, self._enters(loop, counted, end)) if end else False
        self._note_hazards(end.is_taken if end else False)
        end = self._absorb(loop, end, breaks)
        if end is None:
            raise Opaque
        return end.variables, goes_on

    def _absorb(self, loop: Loop, end: Path | None, jumps: Sequence[Path]) -> Path | None:
        """``end``, joined with each of ``jumps`` that has the same types. Python takes the others."""
        for jump in jumps:
            joined: Any = join([jump, end] if end else [jump], self.hazards)
            if end is None or all(name in joined.variables for name in self._carried(loop)):
                end = joined
            else:
                self._exits = either(self._exits, jump.is_taken)
        return end

    def _roll(
        self, loop: Loop, counted: _Counted | None, variables: Variables, enters: Flag, is_outermost: bool
    ) -> Rolled:
        names = [*self._carried(loop), *([counted.name] if counted else ())]
        start = flatten([variables[name] for name in names], self.hazards)
        if self._heap.is_stored_to(start.mutable) or (start.mutable and not is_outermost):
            raise Opaque
        x64 = jax.enable_x64.value

        def unflatten(arrays: Sequence[Any], numbers: Sequence[Any]) -> Variables:
            kinds = map(scalars.kind_of, start.scalars)
            values = [Scalar(number, kind, self.hazards) for number, kind in zip(numbers, kinds, strict=True)]
            return variables | dict(zip(names, rebuild(start.key, arrays, values), strict=True))

        def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
            _compat.limit_equations(MAX_EQUATIONS)
            (arrays, numbers), trips, _, _, self.buffers = state
            self._exits, self._branches = False, 0
            with jax.enable_x64(x64):
                before = unflatten(arrays, numbers)
                older = Traced().add([self._reader, *before.values()]).mutable
                after, goes_on = self._iterate(loop, counted, Path(True, before))
                end = flatten([after[name] for name in names], self.hazards)
                if end.key != start.key or self._exits is True or {*map(id, end.mutable)} & {*map(id, older)}:
                    raise Opaque
            new, exits = (end.arrays, [number_of(x) for x in end.scalars]), self._exits
            if exits is not False:
                new = jax.tree.map(functools.partial(lax.select, exits), (arrays, numbers), new)
            exits = jnp.asarray(exits)
            return new, trips + ~exits, goes_on & ~exits, exits, self.buffers

        outer = self._exits, self._branches, self.buffers
        try:
            state = ((start.arrays, [number_of(x) for x in start.scalars]), np.int32(0), enters, False)
            with wide():
                (arrays, numbers), trips, goes_on, exits, buffers = lax.while_loop(
                    lambda state: state[2] & (state[1] < MAX_TRIPS), body, (*state, self.buffers)
                )
        finally:
            self._exits, self._branches, self.buffers = outer
            self.hazards.clear()
        if [jax.typeof(x) for x in arrays] != [jax.typeof(x) for x in start.arrays]:
            raise Opaque
        self.buffers = buffers
        return Rolled(unflatten(arrays, numbers), trips, goes_on | exits)


class _Counted:
    """A loop over `Rows`, as a ``while`` on a hidden variable."""

    def __init__(self, span: Range, source: Any, number: int) -> None:
        self._span, self._source = span, source
        self.name = f".counter {number}"

    def start(self) -> Variables:
        return {self.name: self._span.start}

    def has_next(self, variables: Variables) -> Flag:
        position, (_, stop, step) = variables[self.name], self._span
        return scalars.truth(position < stop if step > 0 else position > stop)

    def take(self, variables: Variables) -> Variables:
        position = variables[self.name]
        return {ITEM: traced_item(self._source, position), self.name: position + self._span.step}
