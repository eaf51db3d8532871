"""One call of a best-effort function: records operations on a tape, and runs the tape when it must."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_clusterjit import _compat, _scope
from jax_clusterjit._clustering.deferral.escapes import resolve_all
from jax_clusterjit._clustering.deferral.lazy import Lazy, force
from jax_clusterjit._clustering.deferral.plans import Plan, Plans
from jax_clusterjit._clustering.deferral.tape import LARGE_INPUT, Context, Operation, Tape, contexts
from jax_clusterjit._compat import TRANSFORMING_TRACERS, settings_key

# Past this many primitives a tape is cut where it starts to repeat, so that a loop gives few clusters.
_LONG_TAPE = 96
_MAX_TAPE = 384

_MAX_ORPHANED_BYTES = 1 << 20


class Layers(NamedTuple):
    """The fast layers, each of which may be switched off. Without any, operators on arrays are recorded."""

    calls: bool = True  # Rewrite the user's code, so that its calls are recorded too.
    pure_functions: bool = True
    masks: bool = True
    loops: bool = True
    referee: bool = True  # Go back to the plain function while that is faster.


class _Thread(threading.local):
    session: Session | None = None


thread = _Thread()
_scopes = _scope.thread


def recording() -> Session | None:
    """This thread's session, if an operation made now may be deferred. Its tape is then ready for it."""
    session = thread.session
    if session is None:
        return None
    key = settings_key()
    if (key == session.context.key and _scopes.nesting is session.nesting) or session.adapt(key):
        return session
    return None


def _run_if_ours(tape: Tape, reason: str) -> None:
    session = thread.session
    if session is not None and session.tape is tape:
        session.flush(reason)


class Session:
    is_observing = False

    def __init__(self, plans: Plans, layers: Layers, context: Context) -> None:
        self.plans = plans
        # A compiled loop has no reverse derivative, and the entries that a mask hides would spoil one.
        self.layers = layers._replace(masks=False, loops=False) if context.is_transformed else layers
        self.context = context
        self.operations = context.operations
        self.own_operations = plans.operations
        # The scopes that the tape is ready for. A new tape is ready for none to be open.
        self.nesting = _scope.OUTSIDE
        self.tape = Tape(context, _run_if_ours)
        self.stand_ins: list[weakref.ref[Lazy]] = []  # Those that may outlive the call.
        self.selections: list[weakref.ref[Any]] = []  # Those of them that wait at their full size.
        self.functions: dict[Hashable, Callable[..., Any]] = {}  # Those that may have stored one.
        self.saving = 0.0  # An estimate, in seconds, of what eager JAX would have spent in addition.
        self.is_learning = False
        self._prune_at = 256

    def call(self, callee: Callable[[Any], Any], function: Any, args: Any, kwargs: Any) -> Any:
        """Runs ``callee(function)`` in this session, and leaves real arrays wherever it put stand-ins."""
        outer, thread.session, results = thread.session, self, []
        try:
            results.append(callee(function)(*args, **kwargs))
        finally:
            try:
                self.finish(function)
            finally:
                thread.session = outer
            roots = (sys.exception(), *args, kwargs, function, *self.functions.values())
            resolve_all(self.stand_ins, results, roots)
        if outer:
            outer.saving += self.saving
            outer.is_learning |= self.is_learning
        return results[0]

    def adapt(self, key: Hashable) -> bool:
        """Follows a change of settings or scopes. False if operations must run eagerly."""
        nesting = _scopes.nesting
        if not self.records(nesting):
            return False
        if key != self.context.key:
            context = None if self.context.is_transformed else contexts.find(key)
            if context is None:
                return False
            self.flush("a change of JAX's settings")
            self.use(context)
        if nesting.names and self.tape.scope not in (None, nesting.names[0]):
            self.flush(f"the start of scope {nesting.names[0]!r}")
        self.nesting = nesting
        self._mark_scope()
        return True

    def records(self, nesting: _scope.Nesting) -> bool:
        if not nesting.compile and _compat.may_defer():
            self.flush(f"the start of scope {nesting.names[-1]!r}, which has compile=False")
        return nesting.compile

    def use(self, context: Context) -> None:
        self.context = self.tape.context = context
        self.operations = context.operations

    def _mark_scope(self) -> None:
        tape, nesting = self.tape, self.nesting
        if nesting.names or tape.scopes:
            tape.scopes += ((len(tape.steps), nesting),)
            tape.scope = nesting.names[0] if nesting.names else tape.scope

    def emit(self, operation: Operation, operands: Sequence[Any], call: Any = None) -> Any:
        """Records a step and returns its result, or ``NotImplemented`` if an operand rules that out."""
        tape = self.tape
        if (tape.size >= _LONG_TAPE or tape.large) and (reason := self._reason_to_cut(operation)):
            self._cut(reason)
            tape = self.tape
        step: list[Any] = [operation]
        for value in operands:
            kind = type(value)
            if kind is Lazy:
                if value._source is tape:
                    step.append(value._slot)
                    continue
                value = value._array if value._source is None else force(value)
            elif kind is float or kind is int or kind is np.ndarray:
                step.append(~len(tape.inputs))
                # The user may write to a NumPy array before the cluster runs.
                tape.inputs.append(value.copy() if kind is np.ndarray else value)
                continue
            slot = tape.slots.get(id(value))
            if slot is None:
                slot = ~len(tape.inputs)
                is_array = type(value) not in TRANSFORMING_TRACERS
                if is_array and (value.is_deleted() or value._committed) and not self._place(value, slot):
                    return NotImplemented
                tape.inputs.append(value)
                tape.slots[id(value)] = slot
                if operation.has_large_operand and is_array and value.nbytes >= LARGE_INPUT:
                    tape.large += (slot,)
            step.append(slot)
        tape.steps.append(tuple(step))
        tape.size += operation.size or 1
        results, made = tape.results, []
        for aval in operation.avals:
            lazy = Lazy()
            lazy.aval, lazy._source, lazy._slot = aval, tape, len(results)
            results.append(weakref.ref(lazy))
            made.append(lazy)
        return made[0] if operation.build is None else operation.build(made, operands, call)

    def _reason_to_cut(self, operation: Operation) -> str | None:
        size = self.tape.size
        if size >= _MAX_TAPE or (size >= _LONG_TAPE and operation is self.tape.steps[0][0]):
            return "the limit on a cluster's length"
        if self.tape.orphaned_bytes() > _MAX_ORPHANED_BYTES:
            return "the limit on the memory that a cluster holds"
        return None

    def _cut(self, reason: str) -> None:
        self.flush(reason)
        self.nesting = _scopes.nesting
        self._mark_scope()

    def _place(self, array: Any, slot: int) -> bool:
        """Notes the device of a committed input. A cluster runs on one device."""
        if array.is_deleted() or type(array.sharding) is not _compat.SingleDeviceSharding:
            return False
        tape = self.tape
        if tape.device not in (None, array.sharding):
            return False
        tape.device = array.sharding
        tape.committed += (slot,)
        return True

    def flush(self, reason: str) -> None:
        """Runs the open cluster, for the results that something still refers to."""
        tape = self.tape
        if not (tape.inputs or tape.steps):
            return
        self.tape = Tape(self.context, _run_if_ours)
        self.nesting = _scope.OUTSIDE
        live = {lazy._slot: lazy for ref in tape.results if (lazy := ref()) is not None}
        if not live:
            return
        self.watch([tape.results[slot] for slot in live])
        if settings_key() == tape.context.key:
            self._run(tape, live, reason)
        else:
            with _compat.restored_settings(tape.context.saved):
                self._run(tape, live, reason)

    def watch(self, stand_ins: list[weakref.ref[Lazy]]) -> None:
        self.stand_ins += stand_ins
        if len(self.stand_ins) > self._prune_at:
            self.stand_ins = [ref for ref in self.stand_ins if ref() is not None]
            self._prune_at = 2 * len(self.stand_ins) + 256

    def has_stand_ins(self) -> bool:
        stand_ins = self.stand_ins
        while stand_ins and stand_ins[-1]() is None:
            stand_ins.pop()
        return bool(stand_ins)

    def _run(self, tape: Tape, live: dict[int, Lazy], reason: str) -> None:
        for wanted in _by_placement(tape, live) if tape.committed else (tuple(live),):
            arrays = self.execute(self.plans.find(tape, wanted), tape, reason)
            for slot, array in zip(wanted, arrays, strict=True):
                lazy = live[slot]
                lazy._array = array
                lazy._source = None

    def execute(self, plan: Plan, tape: Tape, reason: str) -> list[Any]:
        arrays = self.plans.run_compiled(plan, tape.inputs)
        if arrays is not None:
            self.saving += plan.saving
            return arrays
        compiles = plan.compiles
        arrays = self.plans.run(plan, tape.inputs)
        self.is_learning |= (plan.can_compile and plan.is_new) or plan.runs == 1 or plan.compiles > compiles
        return arrays

    def finish(self, function: Callable[..., Any]) -> None:
        self.flush("the end of the function")

    def leave(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Runs the open cluster before a call of code that might delete or donate an array that it needs."""
        self.flush(self.reason_to_leave(callee))
        copies: dict[int, Any] = {}
        for ref in self.selections:
            if (selection := ref()) is not None and selection._source is not None:
                selection._source.stop_borrowing(copies)

    def reason_to_leave(self, callee: Any) -> str:
        return "a call"

    def nested(self, plans: Plans, layers: Layers, context: Context) -> Session:
        """The session of a best-effort function, or of a callback, that runs inside this one."""
        self.flush("a call of another best-effort function")
        return Session(plans, layers, context)


def _by_placement(tape: Tape, live: dict[int, Lazy]) -> list[tuple[int, ...]]:
    """The results that depend on a committed input, and so are committed too, apart from the others."""
    committed, start = set(tape.committed), 0
    for operation, *operands in tape.steps:
        if not committed.isdisjoint(operands):
            committed.update(range(start, start + len(operation.avals)))
        start += len(operation.avals)
    groups = (tuple(s for s in live if s in committed), tuple(s for s in live if s not in committed))
    return [group for group in groups if group]
