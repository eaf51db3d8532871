"""Runs as many iterations of a Python loop as it can in one ``lax.while_loop``, then hands the loop back."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_clusterjit._clustering.deferral.lazy import force
from jax_clusterjit._clustering.deferral.session import Session, recording
from jax_clusterjit._clustering.deferral.tape import Operation
from jax_clusterjit._clustering.loops.execution import Findings
from jax_clusterjit._clustering.loops.guesses import costly_guesses
from jax_clusterjit._clustering.loops.heap import Heap, store
from jax_clusterjit._clustering.loops.logs import Log
from jax_clusterjit._clustering.loops.rows import Rows
from jax_clusterjit._clustering.loops.scalars import Range, Scalar, kind_of, number_of, wide
from jax_clusterjit._clustering.loops.syntax import Outline
from jax_clusterjit._clustering.loops.tracer import LoopTracer
from jax_clusterjit._clustering.memo import host_values
from jax_clusterjit._clustering.memo.copies import Traced
from jax_clusterjit._clustering.memo.description import Description
from jax_clusterjit._clustering.memo.library import Habit
from jax_clusterjit._clustering.memo.lookup import family_of
from jax_clusterjit._clustering.memo.parts import Opaque, rebuild
from jax_clusterjit._clustering.memo.tracing import agrees_with_numpy, try_trace, with_operands

_ITERATIONS_BEFORE_COMPILING = 2
_MIN_ROWS = 8
_MAX_WAIT = 4096


class LoopSite:
    """A loop in the source. After each attempt that gains nothing, it waits for twice as many iterations."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.wait = _ITERATIONS_BEFORE_COMPILING
        self.patience = 0

    def start(self) -> LoopRun:
        return LoopRun(self)

    def back_off(self) -> None:
        self.wait = max(self.patience - 1, 0)
        self.patience = min(2 * self.patience + 1, _MAX_WAIT)


class LoopRun:
    """One run of a loop. `rewriting/transformer.py` has the statements that use it."""

    __slots__ = ("_is_open", "_rest", "_rows", "_site", "is_done", "item")

    def __init__(self, site: LoopSite) -> None:
        self._site = site
        self._is_open = True
        self._rows: Rows | None = None  # Of a ``for``.
        self._rest: range | None = None  # Their positions, from the current iteration on.
        self.is_done = False

    def iterate(self, iterable: Iterable[Any]) -> Iterable[Any]:
        self._rows = Rows.of(iterable)
        if self._rows and self._rows.span[_MIN_ROWS - 1 :]:
            return self._count(self._rows)
        self._is_open = False
        return iterable

    def _count(self, rows: Rows) -> Iterator[Any]:
        self._rest = rows.span
        while self._rest and not self.is_done:
            self.item = rows.take(self._rest.start)
            yield self.item
            self._rest = self._rest[1:]

    def is_due(self) -> bool:
        if self._is_open and self._site.wait > 0:
            self._site.wait -= 1
            return False
        return self._is_open

    def advance(self, carried: Sequence[Any], invariant: tuple[Any, ...]) -> Sequence[Any]:
        """The ``carried`` variables after zero or more whole iterations."""
        session = recording()
        if session is None or not session.layers.loops:
            self._is_open = False
            return carried
        try:
            trips, carried = self._launch(session, carried, invariant, sys._getframe(1).f_globals)
        except (Opaque, RecursionError):
            trips = 0
        if trips > 1 or self.is_done:
            self._site.patience = 0
        else:
            self._site.back_off()
        if self._rows and self._rest and trips and not self.is_done:
            self._rest = self._rest[trips:]
            self.item = self._rows.take(self._rest.start)
        return carried

    def _launch(
        self,
        session: Session,
        carried: Sequence[Any],
        invariant: tuple[Any, ...],
        namespace: dict[str, Any],
    ) -> tuple[int, Sequence[Any]]:
        outline, rest = self._site.outline, self._rest
        logs = [log.find(root) for log, root in zip(outline.logs, invariant, strict=False)]
        call = Description().add(carried)
        if call.has_numpy or call.has_closure:
            raise Opaque
        call.add([tuple(map(len, logs)), rest and (rest.start, rest.stop, str(rest.step))])
        varying = len(call.scalars)
        call.add([self._rows and self._rows.source])
        cells = tuple(map(types.CellType, invariant[len(logs) :]))
        call.add_reachable([types.FunctionType(outline.reader, namespace, None, None, cells)])
        is_aliased = logs and len({*map(id, logs)}.difference(map(id, call.mutable))) < len(logs)
        family = family_of(session, self._site, call, range(varying), floats_vary=False)
        if is_aliased or family is None or not call.arrays:
            raise Opaque
        operation, numbers = family.find(call) or family.learn(
            session, call, functools.partial(_trace, self._site, call)
        )
        if operation is None:
            raise Opaque
        operands = [*call.arrays, np.array(numbers, np.float64).view(np.uint32)] if numbers else call.arrays
        launched = session.emit(operation, operands)
        if launched is NotImplemented:
            raise Opaque
        layout, arrays, packed = launched
        try:
            trips, is_running, *numbers = (
                np.asarray(force(packed, "the end of a compiled loop")).view(np.float64).tolist()
            )
        except Exception as error:  # Python has not given the loop up yet, and raises what it must.
            raise Opaque from error
        session.saving += trips * operation.saving
        self.is_done = not is_running
        return int(trips), layout.unpack(iter(arrays), numbers, logs, call) if trips else carried


class _Layout:
    """How a loop's variables, places and logs lie in its results."""

    def __init__(self, end: Description, findings: Findings, logs: Sequence[Log]) -> None:
        self._key, self._kinds = end.key, [kind_of(scalar) for scalar in end.scalars]
        self._places = [*findings.places.values()]
        self._formats = [findings.formats.get(log) for log in logs]

    def unpack(
        self, arrays: Iterator[Any], numbers: list[float], logs: Sequence[list[Any]], call: Description
    ) -> list[Any]:
        """Brings the user's objects and logs up to date, and returns the variables."""
        values = rebuild(self._key, arrays, [kind(x) for kind, x in zip(self._kinds, numbers, strict=False)])
        start = len(self._kinds)
        for log, form in zip(logs, self._formats, strict=True):
            if form:
                end = start + 1 + len(form.kinds) * (form.capacity + 1)
                log += form.read(int(numbers[start]) - len(log), arrays, numbers[start + 1 : end])
                start = end
        owners = call.copied_parts() if self._places else []
        for owner, key in reversed(self._places):
            store(owners[owner], key, values.pop())
        return values


def _trace(site: LoopSite, call: Description, varying: list[int]) -> Operation | None:
    outline = site.outline
    # ``y = buffer`` and then ``y += x`` would write to the user's NumPy array.
    may_write = call.has_numpy and not outline.updated_in_place.issubset(outline.carried)
    # Both sides of a branch are run, the one that is not taken too.
    if may_write or call.habits & (Habit.MAY_NOT_END | Habit.CHECKS_TYPES):
        return None
    if not host_values.can_pass_for_tracers(call):
        return None
    program = _Program(outline, call, varying)
    operands = [*call.arrays, *([np.zeros(2 * len(varying), np.uint32)] if varying else [])]
    findings, known, jaxpr = program.findings, -1, None
    while known < findings.count():
        known, jaxpr = findings.count(), try_trace(program, operands)
        if findings.is_hopeless:
            site.patience = _MAX_WAIT
            return None
        findings.costly |= costly_guesses(jaxpr) if jaxpr else set()
    if jaxpr is None or host_values.hides_an_error(jaxpr):
        return None
    if not host_values.only_handed_to_jax(jaxpr, host_values.numpy_positions(call), by_library=False):
        return None
    layout, refusals = program.layout, program.refusals
    if not agrees_with_numpy(program, operands, call, jaxpr) or program.refusals != refusals:
        return None
    return Operation(jaxpr, lambda results, *_: (layout, results[:-1], results[-1]), is_loop=True)


class _Program:
    """A loop as a function of arrays. Its scalars come in, and go out, as the bits of one float64 array."""

    layout: _Layout
    refusals: int

    def __init__(self, outline: Outline, call: Description, varying: list[int]) -> None:
        self._outline, self._call, self._varying = outline, call, varying
        self.findings = Findings()

    def __call__(self, *tracers: Any) -> list[Any]:
        outline, findings, hazards = self._outline, self.findings, []
        values = self._inputs(tracers, hazards)
        *carried, lengths, span, source, reader = values
        heap = Heap(values, findings.places)
        tracer = LoopTracer(reader, heap, findings, hazards)
        try:
            after, trips, is_running = tracer.run(
                outline.loop,
                dict(zip(outline.carried, carried, strict=True)),
                dict(zip(outline.logs, lengths, strict=True)),
                span and Range(span[0], span[1], int(span[2])),
                source,
            )
        finally:
            findings.is_hopeless |= heap.is_spoilt
        end = Traced().add([after[name] for name in (*outline.carried, *heap.variables())])
        self.layout, self.refusals = _Layout(end, findings, outline.logs), tracer.refusals
        arrays, numbers = end.arrays, [trips, is_running, *map(number_of, end.scalars)]
        for log in filter(tracer.buffers.__contains__, outline.logs):
            arrays += tracer.buffers[log][0]
            numbers += [number_of(after[log.length]), *tracer.buffers[log][1]]
        with wide():
            packed = jnp.concatenate([jnp.asarray(number, np.float64).reshape(-1) for number in numbers])
            return [*arrays, lax.bitcast_convert_type(packed, np.uint32).reshape(-1)]

    def _inputs(self, tracers: Sequence[Any], hazards: list[Any]) -> list[Any]:
        call, varying, count = self._call, self._varying, len(self._call.arrays)
        with wide():
            numbers = lax.bitcast_convert_type(tracers[count].reshape(-1, 2), np.float64) if varying else ()
            scalars = [Scalar(numbers[i], type(call.scalars[n]), hazards) for i, n in enumerate(varying)]
        return rebuild(call.key, tracers[:count], with_operands(call.scalars, varying, scalars))
