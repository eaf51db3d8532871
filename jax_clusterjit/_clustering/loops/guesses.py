"""Finds the statements that cost too much to run on the iterations that do not reach them."""

import collections
import re
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._numpy import bytes_of, flops_of

# In flops or bytes: about what it costs to have Python take an iteration.
_NEGLIGIBLE = 400_000
_TRIPS = 16  # Of a loop inside a statement, at a guess.


def guessing(number: int) -> Any:
    """Marks what is traced here as the work of a statement that may not be reached."""
    return jax.named_scope(f"branch {number}")


def costly_guesses(jaxpr: ClosedJaxpr) -> set[int]:
    """The numbers of the marked statements that would slow their loop by a quarter or more."""
    work = collections.Counter[int | None]()
    pending = [jaxpr]
    for body in pending:
        for eqn in body.jaxpr.eqns:
            mark = re.search(r"\bbranch (\d+)", str(eqn.source_info.name_stack))
            if eqn.primitive.name == "while" and not mark:
                pending += [inner.jaxpr for inner in bodies(eqn)]
            else:
                work[int(mark[1]) if mark else None] += _work(eqn)
    limit = max(_NEGLIGIBLE, work.pop(None, 0) / 4)
    return {number for number, amount in work.items() if number is not None and amount > limit}


def _work(eqn: JaxprEqn) -> int:
    inside = [_work(inner) for body in bodies(eqn) for inner in body.jaxpr.jaxpr.eqns]
    if eqn.primitive.name in LOOPS:
        return eqn.params.get("length", _TRIPS) * sum(inside)
    return sum(inside) if inside else max(flops_of(eqn), bytes_of(eqn) // 4)
