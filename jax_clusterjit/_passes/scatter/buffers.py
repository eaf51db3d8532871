"""Which buffers an equation may overwrite, and which reads of them would outlive that."""

import itertools

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._ir.inspection import runs
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.update import UPDATES


def overwritten(eqn: JaxprEqn) -> list[Atom]:
    """The operands that ``eqn`` may change in place."""
    return [eqn.invars[place] for place in reused_operands(eqn).values()]


def reused_operands(eqn: JaxprEqn) -> dict[int, int]:
    """For each result of an update, or of a loop or branch with one, the operand whose buffer it may take."""
    name = eqn.primitive.name
    if name in UPDATES:
        return {0: 0}
    if name not in LOOPS | {"cond"} or not runs(eqn, UPDATES):
        return {}
    if name in LOOPS:
        first = len(eqn.invars) - len(eqn.outvars) if name == "while" else _compat.scan_arity(eqn)[0]
        return {
            number: first + number
            for number, (old, new) in enumerate(dataflow.carries(eqn))
            if new is not old
        }
    found: dict[int, int] = {}
    for number, sources in enumerate(zip(*map(_sources, eqn.params["branches"]), strict=True)):
        places = [1 + given for given, _ in sources if given is not None]
        arrays = {id(eqn.invars[place]) for place in places}
        is_new = arrays.isdisjoint(id(eqn.invars[place]) for place in found.values())
        if (
            len(places) == len(sources)
            and len(arrays) == 1
            and is_new
            and any(is_changed for _, is_changed in sources)
        ):
            found[number] = places[0]
    return found


@_compat.weakref_lru_cache
def _sources(branch: ClosedJaxpr) -> list[tuple[int | None, bool]]:
    """For each result, the input whose buffer it may take, and whether it is changed on the way."""
    inputs = {var: (number, False) for number, var in enumerate(branch.jaxpr.invars)}
    for eqn in branch.eqns:
        for number, place in reused_operands(eqn).items():
            if isinstance(array := eqn.invars[place], Var) and array in inputs:
                inputs[eqn.outvars[number]] = inputs[array][0], True
    return [
        inputs.get(atom, (None, True)) if isinstance(atom, Var) else (None, True)
        for atom in branch.jaxpr.outvars
    ]


def flows_only_into(eqn: JaxprEqn, sink: JaxprEqn, context: Context) -> bool:
    """Whether all that is computed from ``eqn`` is computed on the way to ``sink``."""
    return _ways_out(eqn, sink, frozenset(), context) is not None


def escaping(read: JaxprEqn, sink: JaxprEqn, context: Context) -> list[JaxprEqn]:
    """What must be in memory for ``read`` to be over before ``sink``: nothing, some sums of it, or itself."""
    sums = _ways_out(read, sink, dataflow.REDUCTIONS, context)
    return [read] if sums is None else [eqn for eqn in sums if not _leads_to(eqn, sink, context)]


def _leads_to(eqn: JaxprEqn, sink: JaxprEqn, context: Context) -> bool:
    reached = [eqn]
    for current in itertools.islice(reached, dataflow.HORIZON):
        readers = (reader for var in current.outvars for reader in context.consumers(var))
        reached += [reader for reader in readers if reader not in reached]
    return sink in reached


def _ways_out(
    eqn: JaxprEqn, sink: JaxprEqn, exits: frozenset[str], context: Context
) -> list[JaxprEqn] | None:
    """The ``exits`` before ``sink`` that are computed from ``eqn``, if all else is on the way to these."""
    pending, seen, found = [eqn], {id(sink)}, []
    while pending:
        current = pending.pop()
        if len(seen) > dataflow.HORIZON or context.position(current) > context.position(sink):
            return None
        if current.primitive.name in exits:
            found.append(current)
            continue
        for var in current.outvars:
            if context.is_output(var):
                return None
            pending += [reader for reader in dict.fromkeys(context.consumers(var)) if id(reader) not in seen]
            seen.update(map(id, pending))
    return found
