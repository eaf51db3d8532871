"""What a rule may ask about the surroundings of an equation. Each analysis runs on first use."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jax_clusterjit import _compat, _numpy
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir.bodies import Body, bodies

MAX_FOLDED_ELEMENTS = 1 << 22
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """One jaxpr as it was before the pass, and the equation, if any, whose body it is."""

    jaxpr: ClosedJaxpr
    parent: Context | None = None
    caller: JaxprEqn | None = None
    invariants: Sequence[Atom] = ()

    @functools.cached_property
    def bodies(self) -> dict[JaxprEqn, list[Body]]:
        """Those of each equation that has any."""
        return {eqn: found for eqn in self.jaxpr.eqns if (found := bodies(eqn))}

    def remember(self, key: Hashable, analyse: Callable[[], T]) -> T:
        """The result of a rule's own analysis of this jaxpr, which runs once for each ``key``."""
        if key not in self._answers:
            self._answers[key] = analyse()
        return self._answers[key]

    def producer(self, atom: Atom) -> JaxprEqn | None:
        """The equation of this jaxpr that computes ``atom``."""
        return None if isinstance(atom, Literal) else self._producers.get(atom)

    def consumers(self, atom: Atom) -> Sequence[JaxprEqn]:
        """The equations of this jaxpr that read ``atom``, in order, once for each read."""
        return () if isinstance(atom, Literal) else self._consumers.get(atom, ())

    def is_output(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self._outputs

    def is_used(self, atom: Atom) -> bool:
        return bool(self.consumers(atom)) or self.is_output(atom)

    def is_used_once(self, atom: Atom) -> bool:
        return len(self.consumers(atom)) + self.is_output(atom) == 1

    def position(self, eqn: JaxprEqn) -> int:
        return self._positions[eqn.outvars[0]] if eqn.outvars else len(self.jaxpr.eqns)

    def input_number(self, atom: Atom) -> int | None:
        return None if isinstance(atom, Literal) else self._input_numbers.get(atom)

    def outer(self, atom: Atom) -> Atom | None:
        """The value in the parent's jaxpr that the input ``atom`` always equals."""
        number = self.input_number(atom)
        return self.invariants[number] if number is not None and number < len(self.invariants) else None

    def depends_on_inputs(self, atom: Atom) -> bool:
        """If not, XLA may compute ``atom`` while it compiles."""
        return isinstance(atom, Var) and atom in self._input_dependents

    def is_constant(self, atom: Atom) -> bool:
        """Whether `constant` can compute ``atom``. This computes nothing."""
        return isinstance(atom, Literal) or atom in self._constant_vars

    def constant(self, atom: Atom) -> np.ndarray | None:
        """The value of ``atom``, if it is known now, exactly, and of moderate size."""
        if not self.is_constant(atom):
            return None
        pending = [atom]
        while pending:  # A stack, not recursion: chains of constants can be very long.
            missing = self._fold(pending[-1])
            pending.extend(missing) if missing else pending.pop()
        return self._value(atom)

    def _value(self, atom: Atom) -> np.ndarray:
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else self._values[atom]  # pyright: ignore[reportAttributeAccessIssue]

    def _fold(self, atom: Atom) -> list[Atom]:
        """Computes ``atom``, or else lists the operands to compute first."""
        if isinstance(atom, Literal) or atom in self._values:
            return []
        if eqn := self.producer(atom):
            if missing := [a for a in eqn.invars if isinstance(a, Var) and a not in self._values]:
                return list(missing)
            results = _numpy.evaluate(eqn, [self._value(a) for a in eqn.invars])
            self._values.update(zip(eqn.outvars, results, strict=True))
        elif self.parent and (outer := self.outer(atom)) is not None:
            self._values[atom] = self.parent.constant(outer)
        else:
            self._values[atom] = np.asarray(self._consts[atom], atom.aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
        return []

    @functools.cached_property
    def _values(self) -> dict[Var, Any]:
        return {}

    @functools.cached_property
    def _answers(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _consts(self) -> dict[Var, Any]:
        return _compat.consts_of(self.jaxpr)

    @functools.cached_property
    def _constant_vars(self) -> set[Var]:
        known = {var for var, value in self._consts.items() if _is_foldable(var) and _is_readable(value)}
        if self.parent:
            pairs = zip(self.jaxpr.jaxpr.invars, self.invariants, strict=False)
            known.update(var for var, outer in pairs if self.parent.is_constant(outer))
        # Floats are compared exactly unless they are subnormal. ``jnp.tril_indices`` compares ones and zeros.
        whole: set[Var] = set()
        for eqn in self.jaxpr.eqns:
            if not known.issuperset(variables(eqn.invars)) or not all(map(_is_foldable, eqn.outvars)):
                continue
            is_whole = all(
                _is_whole(atom) or (isinstance(atom, Var) and atom in whole) for atom in eqn.invars
            )
            if _numpy.is_exact(eqn) or (is_whole and eqn.primitive.name in _COMPARISONS):
                known.update(eqn.outvars)
                if is_whole and eqn.primitive.name != "bitcast_convert_type":
                    whole.update(eqn.outvars)
        return known

    @functools.cached_property
    def _input_dependents(self) -> set[Var]:
        dependents = set(self.jaxpr.jaxpr.invars)
        for eqn in self.jaxpr.eqns:
            if eqn.effects or not dependents.isdisjoint(variables(eqn.invars)):
                dependents.update(eqn.outvars)
        return dependents

    @functools.cached_property
    def _producers(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}

    @functools.cached_property
    def _consumers(self) -> dict[Var, list[JaxprEqn]]:
        consumers = collections.defaultdict(list)
        for eqn in self.jaxpr.eqns:
            for atom in eqn.invars:
                if isinstance(atom, Var):
                    consumers[atom].append(eqn)
        return consumers

    @functools.cached_property
    def _positions(self) -> dict[Var, int]:
        return {eqn.outvars[0]: position for position, eqn in enumerate(self.jaxpr.eqns) if eqn.outvars}

    @functools.cached_property
    def _input_numbers(self) -> dict[Var, int]:
        return {var: number for number, var in enumerate(self.jaxpr.jaxpr.invars)}

    @functools.cached_property
    def _outputs(self) -> set[Var]:
        return set(variables(self.jaxpr.jaxpr.outvars))


def variables(atoms: Sequence[Atom]) -> list[Var]:
    """The atoms that are no literals, and so can be hashed."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def is_plain_array(aval: Any) -> bool:
    """Whether ``aval`` is an array of known shape that NumPy could hold: no token, ref or key."""
    return (
        type(aval) is jax.core.ShapedArray
        and isinstance(aval.dtype, np.dtype)
        and aval.dtype != jax.dtypes.float0
        and all(isinstance(size, int) for size in aval.shape)
    )


def _is_foldable(var: Any) -> bool:
    return is_plain_array(var.aval) and math.prod(var.aval.shape) <= MAX_FOLDED_ELEMENTS


def _is_whole(atom: Any) -> bool:
    """Whether its type, or its value as a literal, shows that ``atom`` holds whole numbers."""
    aval: Any = atom.aval
    kind = aval.dtype.kind if is_plain_array(aval) else None
    if kind == "f" and isinstance(atom, Literal) and not aval.shape:
        return float(atom.val).is_integer()
    return kind in ("b", "i", "u")


def _is_readable(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable
