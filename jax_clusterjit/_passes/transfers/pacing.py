"""When a loop flushes its log. A device has no clock, so it counts work, and each flush says how much.

A step counts as `STEP` units. What can make one step far longer than those before counts on top of
that: each trip of an inner ``while``, and a large branch of a ``cond``.
"""

import math

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit._ir.bodies import bodies

# A flush costs tens of microseconds. At these intervals that is lost in the noise, and the same
# work may suddenly take ten times as long before a record is 0.2 s late.
FLUSH_SECONDS = 0.02
MAX_STEPS = 256

STEP = 16
MAX_WORK = MAX_STEPS * STEP

_ELEMENTS_PER_UNIT = 1024
_MAX_GROWTH = 16


def next_allowance(allowance: int, left: int, seconds: float) -> int:
    """How much work a loop may do until the next flush, if it has ``left`` after ``seconds``."""
    if left == allowance:  # The loop has not run.
        return allowance
    growth = min(_MAX_GROWTH, FLUSH_SECONDS / max(seconds, 1e-9))
    return min(max(1, int((allowance - left) * growth)), MAX_WORK)


def work(jaxpr: ClosedJaxpr) -> int:
    """A rough count, from the sizes of the results alone."""
    return min(_elements(jaxpr) // _ELEMENTS_PER_UNIT, MAX_WORK)


def _elements(jaxpr: ClosedJaxpr) -> int:
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(_elements(body.jaxpr) for body in bodies(eqn))
        total += (1 + inner) * eqn.params.get("length", 1) if inner else _size(eqn)
    return total


def _size(eqn: JaxprEqn) -> int:
    return sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
