"""Layout assignment: which values are views, which are copied, which are overwritten, and when each dies."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat, _numpy
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.bodies import CALLS, bodies
from jax_clusterjit._numpy.arrays import LARGE, Type

_NONE: frozenset[int] = frozenset()

# Their result is as writable as their operand.
_WHOLE_VIEWS = frozenset({"reshape", "squeeze", "transpose"})


@dataclasses.dataclass
class Step:
    """How to run one equation."""

    eqn: JaxprEqn
    # The layouts of its `bodies`.
    callees: Sequence["Layout"] = ()
    # The operand that the result may overwrite.
    into: int | None = None
    # The operands to copy first, since a loop will overwrite them.
    copied: frozenset[int] = _NONE
    # The result is a small view, to be copied so that it does not pin a large array.
    detached: bool = False
    # The values that are read here for the last time, or never.
    dead: Sequence[Var] = ()


class Layout(NamedTuple):
    """How to run a jaxpr."""

    consts: dict[Var, Any]
    inputs: Sequence[Var]
    steps: Sequence[Step]
    outputs: Sequence[Atom]
    # The outputs that are writable and share their memory with nothing that the caller can see.
    owned: frozenset[int]
    # Whether it overwrites any input.
    overwrites: bool


def assign_layout(jaxpr: ClosedJaxpr, *, reuse: bool = True) -> Layout:
    """The layout of a program that leaves its inputs alone. Without ``reuse``, nothing is overwritten."""
    return _Planner(reuse).plan(jaxpr, _NONE, len(jaxpr.out_avals))


def last_uses(jaxpr: Any) -> dict[Var, int]:
    """The position of the last equation that reads each variable. That of an output is past the end."""
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {
        atom: position for position, atoms in enumerate(readers) for atom in atoms if isinstance(atom, Var)
    }


class _Memory:
    """Which live values may share which buffers. A buffer is named by the first value that it holds."""

    def __init__(self, jaxpr: Any, owned: frozenset[int]) -> None:
        self.last = last_uses(jaxpr)
        self.writable: set[Var] = set()
        # Only the buffers that the program owns are tracked.
        self.buffers: dict[Var, set[Var]] = {}
        self.holders: dict[Var, set[Var]] = {}
        for number in owned:
            self.allocate(jaxpr.invars[number])

    def allocate(self, var: Var) -> None:
        if Type.of(var.aval).shape:
            self.buffers[var], self.holders[var] = {var}, {var}
            self.writable.add(var)

    def alias(self, var: Var, operands: Sequence[Atom]) -> None:
        if not Type.of(var.aval).shape:  # A scalar is a copy.
            return
        self.buffers[var] = {
            b for atom in operands if isinstance(atom, Var) for b in self.buffers.get(atom, ())
        }
        for buffer in self.buffers[var]:
            self.holders[buffer].add(var)

    def release(self, var: Var) -> None:
        for buffer in self.buffers.pop(var, ()):
            self.holders[buffer].discard(var)

    def sharers(self, atom: Atom) -> set[Var] | None:
        """The live values in the memory of ``atom``, if that is writable."""
        if isinstance(atom, Var) and atom in self.writable:
            return set().union(*(self.holders[buffer] for buffer in self.buffers[atom]))
        return None

    def is_alone(self, atom: Atom, among: Sequence[Atom]) -> bool:
        """Whether ``atom`` is writable, and no other of ``among`` is in its memory."""
        sharers = self.sharers(atom)
        return bool(sharers) and sum(isinstance(other, Var) and other in sharers for other in among) == 1

    def is_spent(self, atom: Atom, position: int) -> bool:
        """Whether ``atom`` is writable, and nothing reads its memory after ``position``."""
        sharers = self.sharers(atom)
        return bool(sharers) and all(self.last[var] <= position for var in sharers)


class _Planner:
    def __init__(self, reuse: bool) -> None:
        self._reuse = reuse
        self._plans: dict[tuple[Any, frozenset[int], int], Layout] = {}

    def plan(self, closed: ClosedJaxpr, owned: frozenset[int], kept: int) -> Layout:
        """``owned`` inputs may be overwritten. Outputs after the first ``kept`` are copied at once."""
        key = (closed, owned, kept)
        if key not in self._plans:
            self._plans[key] = self._plan(closed, owned, kept)
        return self._plans[key]

    def _plan(self, closed: ClosedJaxpr, owned: frozenset[int], kept: int) -> Layout:
        jaxpr = closed.jaxpr
        memory, steps, overwrites = _Memory(jaxpr, owned), [], False
        given = {jaxpr.invars[number] for number in owned}
        for position, eqn in enumerate(jaxpr.eqns):
            step = Step(eqn)
            place = self._place_callees if bodies(eqn) else self._place_operation
            overwritten, fresh = place(step, memory, position, jaxpr.eqns)
            overwrites |= any(given & memory.buffers[eqn.invars[number]] for number in overwritten)  # pyright: ignore[reportArgumentType]
            for number, var in enumerate(eqn.outvars):
                memory.allocate(var) if number in fresh else memory.alias(var, eqn.invars)
            if eqn.primitive.name in _WHOLE_VIEWS and memory.sharers(eqn.invars[0]):
                memory.writable.update(var for var in eqn.outvars if Type.of(var.aval).shape)
            touched = dict.fromkeys(atom for atom in (*eqn.invars, *eqn.outvars) if isinstance(atom, Var))
            step.dead = [var for var in touched if memory.last.get(var, position) == position]
            for var in step.dead:
                memory.release(var)
            steps.append(step)
        outputs = jaxpr.outvars[:kept]
        unshared = frozenset(number for number, atom in enumerate(outputs) if memory.is_alone(atom, outputs))
        consts = _compat.consts_of(closed)
        return Layout(consts, jaxpr.invars, steps, jaxpr.outvars, unshared, overwrites)

    def _place_operation(
        self, step: Step, memory: _Memory, position: int, eqns: Sequence[JaxprEqn]
    ) -> tuple[Sequence[int], Sequence[int]]:
        """The operands that an equation overwrites, and the results that it owns."""
        eqn = step.eqn
        results = range(len(eqn.outvars))
        if not _numpy.has(eqn, _numpy.Trait.ALLOCATES):
            step.detached = self._reuse and _pins_memory(eqn, memory, eqns)
            return (), results if step.detached else ()
        for number in _numpy.overwritable(eqn) if self._reuse else ():
            operand = eqn.invars[number]
            # A ufunc copes with overlap among its operands.
            may_overlap = _numpy.has(eqn, _numpy.Trait.ELEMENTWISE)
            if memory.is_spent(operand, position) and (may_overlap or memory.is_alone(operand, eqn.invars)):
                step.into = number
                return [number], results
        return (), results

    def _place_callees(
        self, step: Step, memory: _Memory, position: int, eqns: Sequence[JaxprEqn]
    ) -> tuple[Sequence[int], Sequence[int]]:
        eqn, name = step.eqn, step.eqn.primitive.name
        callees = [body.jaxpr for body in bodies(eqn)]
        spent = {
            number
            for number, atom in enumerate(eqn.invars)
            if self._reuse and memory.is_spent(atom, position) and memory.is_alone(atom, eqn.invars)
        }
        if name in CALLS or name == "cond":
            given = frozenset(number - (name == "cond") for number in spent)
            step.callees = [self.plan(callee, given, len(eqn.outvars)) for callee in callees]
            overwrites = any(layout.overwrites for layout in step.callees)
            return [*spent] if overwrites else (), [*frozenset.intersection(*(c.owned for c in step.callees))]
        step.callees = [self.plan(callee, _NONE, len(callee.out_avals)) for callee in callees]
        if name == "scan":
            consts, count = _compat.scan_arity(eqn)
            first = consts
        elif name == "while" and not callees[0].out_avals[0].shape:  # pyright: ignore[reportAttributeAccessIssue]
            consts, count = eqn.params["body_nconsts"], len(eqn.outvars)
            first = consts + eqn.params["cond_nconsts"]
        else:
            return (), ()
        # The loop owns the carries that the body, given them, hands back as its own.
        carried = {n for n in range(count) if self._reuse and Type.of(eqn.outvars[n].aval).shape}
        while carried:
            layout = self.plan(callees[-1], frozenset(consts + n for n in carried), count)
            if layout.overwrites and carried <= layout.owned:
                step.callees[-1] = layout
                break
            carried = carried & layout.owned if layout.overwrites else set()
        operands = {first + n for n in carried}
        step.copied = frozenset(operands - spent)
        return [*operands & spent], [*carried, *range(count, len(eqn.outvars))]


def _pins_memory(eqn: JaxprEqn, memory: _Memory, eqns: Sequence[JaxprEqn]) -> bool:
    """Whether a view would outlive a much larger array, and keep it from being updated or freed."""
    if eqn.primitive.multiple_results or not eqn.invars or not isinstance(operand := eqn.invars[0], Var):
        return False
    view = eqn.outvars[0]
    for buffer in memory.buffers.get(operand, ()) if Type.of(view.aval).shape else ():
        whole, part = Type.of(buffer.aval).size, Type.of(view.aval).size
        end = max((memory.last[var] for var in memory.holders[buffer] & memory.writable), default=-1)
        if end == len(eqns) or memory.last.get(view, -1) < end:
            continue
        is_updated = end >= 0 and (_numpy.has(eqns[end], _numpy.Trait.UPDATES) or bool(bodies(eqns[end])))
        if (is_updated and 2 * part <= whole) or (whole >= LARGE and 8 * part <= whole):
            return True
    return False
