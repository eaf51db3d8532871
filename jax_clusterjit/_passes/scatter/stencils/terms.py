"""The expression behind an array, with each of its terms placed on that array's grid."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._passes.scatter.dataflow import ELEMENTWISE
from jax_clusterjit._passes.scatter.regions import Box
from jax_clusterjit._passes.scatter.update import UPDATES, dtype_of, shape_of, size_of

# These choose between their operands by position.
LAYERED = UPDATES | {"concatenate", "pad"}


class Place(NamedTuple):
    """The index ``(point[axis] + offset) / step`` into one axis of an array. Without an axis, ``offset``."""

    axis: int | None
    offset: int
    step: int = 1

    def into(self, span: range) -> Place:
        """The index into an array that fills ``span`` of this one."""
        if self.axis is None:
            return Place(None, (self.offset - span.start) // span.step)
        return Place(self.axis, self.offset - span.start * self.step, self.step * span.step)

    def out_of(self, span: range) -> Place:
        """The index into an array of which this one is ``span``."""
        if self.axis is None:
            return Place(None, span.start + self.offset * span.step)
        step = self.step // span.step
        return Place(self.axis, self.offset + span.start * step, step)


View = tuple[Place, ...]


@dataclasses.dataclass(eq=False)
class Term:
    """The element of ``atom`` at ``view``, for each point of the grid. It matters only within ``needed``."""

    atom: Atom
    view: View
    needed: Box
    # Without one, the term is read from memory.
    eqn: JaxprEqn | None = None
    operands: list[Term] = dataclasses.field(default_factory=list)
    # For each operand of a layered equation but the first, where it covers the earlier ones.
    boxes: list[Box] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Stencil:
    """An expression over a grid. Each term comes after its operands."""

    terms: list[Term]

    @property
    def root(self) -> Term:
        return self.terms[-1]

    @functools.cached_property
    def reads(self) -> list[Term]:
        return [term for term in self.terms if term.eqn is None]

    @functools.cached_property
    def sources(self) -> list[Atom]:
        return list({id(term.atom): term.atom for term in self.reads}.values())

    @functools.cached_property
    def _views(self) -> collections.Counter[int]:
        return collections.Counter(id(term.atom) for term in self.terms)

    def views(self, atom: Atom) -> int:
        """At how many shifts ``atom`` is needed."""
        return self._views[id(atom)]

    @property
    def has_shifts(self) -> bool:
        """Whether it does more than join or pad its sources, which XLA does well enough."""
        is_shifted = any(self.views(atom) > 1 for atom in self.sources if size_of(atom) > 1)
        return any(is_shifted or eqn.primitive.name in UPDATES for eqn in self.layered)

    @functools.cached_property
    def overwritable(self) -> list[Atom]:
        """The sources of the root's type of which each element is read only for its own place."""
        root = self.root
        shifted = {id(term.atom) for term in self.reads if term.view != root.view}
        kind = shape_of(root.atom), dtype_of(root.atom)
        return [a for a in self.sources if id(a) not in shifted and (shape_of(a), dtype_of(a)) == kind]

    @functools.cached_property
    def eqns(self) -> list[JaxprEqn]:
        return list({id(term.eqn): term.eqn for term in self.terms if term.eqn}.values())

    @functools.cached_property
    def layered(self) -> list[JaxprEqn]:
        return [eqn for eqn in self.eqns if eqn.primitive.name in LAYERED]

    @property
    def structure(self) -> Hashable:
        """Equal for stencils that are the same function of their `sources`."""
        numbers = {id(one): n for group in (self.terms, self.sources) for n, one in enumerate(group)}

        def describe(term: Term) -> Hashable:
            if term.eqn is None:
                return numbers[id(term.atom)], term.view
            # The views of the reads, and the boxes, say all that matters of the other equations.
            params = term.eqn.params.items() if term.eqn.primitive.name in ELEMENTWISE else ()
            return term.eqn.primitive, *params, *term.boxes, *(numbers[id(part)] for part in term.operands)

        return tuple((term.atom.aval, term.needed, describe(term)) for term in self.terms)


def is_thin(part: Atom, whole: Atom) -> bool:
    """Whether ``part`` is better computed by itself than at every point of ``whole``."""
    return 8 * size_of(part) <= size_of(whole)
