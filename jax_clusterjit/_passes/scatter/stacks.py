"""Follows a value back to where it is computed, through the sequences that one ``scan`` hands to another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.dead_code import eliminate_dead_code


class Origin(NamedTuple):
    atom: Atom
    context: Context
    # What another value of that jaxpr, from the same trip, is called where the search began.
    name_here: Callable[[Atom], Atom | None]


def origin(atom: Atom, context: Context, depth: int = 0) -> Origin | None:
    """``depth`` counts the leading axes of ``atom`` that loops have stacked, or will take apart."""
    eqn, number, loop = context.producer(atom), context.input_number(atom), context.caller
    if eqn and eqn.primitive.name == "scan" and depth:
        body = context.remember(
            (origin, eqn), lambda: Context(eqn.params["jaxpr"], context, eqn, _constants(eqn))
        )
        carried = _compat.scan_arity(eqn)[1]
        pairs = list(zip(body.jaxpr.jaxpr.outvars, eqn.outvars, strict=True))[carried:]
        inner = _renamed(atom, [(stack, element) for element, stack in pairs])
        return _through(inner and origin(inner, body, depth - 1), pairs)
    if loop and context.parent and number is not None and loop.primitive.name == "scan":
        first = sum(_compat.scan_arity(loop))
        pairs = list(zip(loop.invars, context.jaxpr.jaxpr.invars, strict=True))[first:]
        if number >= first:
            return _through(origin(loop.invars[number], context.parent, depth + 1), pairs)
    if context.parent and (outer := context.outer(atom)) is not None:
        pairs = list(zip(context.invariants, context.jaxpr.jaxpr.invars, strict=False))
        return _through(origin(outer, context.parent, depth), pairs)
    return None if depth else Origin(atom, context, lambda other: other)


def _constants(scan: JaxprEqn) -> list[Atom]:
    return list(scan.invars[: _compat.scan_arity(scan)[0]])


def _through(found: Origin | None, pairs: Sequence[tuple[Atom, Atom]]) -> Origin | None:
    return found and found._replace(name_here=lambda other: _renamed(found.name_here(other), pairs))


def _renamed(atom: Atom | None, pairs: Sequence[tuple[Atom, Atom]]) -> Atom | None:
    return next((new for old, new in pairs if old is atom), None)


def drop_unread(closed: ClosedJaxpr) -> ClosedJaxpr:
    """A sequence that its ``scan`` no longer reads need not be stacked."""
    closed = eliminate_dead_code(closed)
    for scan in (eqn for eqn in closed.eqns if eqn.primitive.name == "scan"):
        body = Context(scan.params["jaxpr"])
        if not all(map(body.is_used, body.jaxpr.jaxpr.invars[sum(_compat.scan_arity(scan)) :])):
            return _compat.pruned(closed, [True] * len(closed.out_avals))
    return closed
