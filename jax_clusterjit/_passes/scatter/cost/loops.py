"""Estimates for the rules that change a whole loop."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._ir.inspection import equations, runs
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import (
    SCATTERED,
    STREAM,
    Estimate,
    fence_time,
    short_runs,
    trips,
    trips_of,
)
from jax_clusterjit._passes.scatter.update import UPDATES, Update, bytes_in, shape_of, size_of

# To dispatch a kernel. XLA runs a few in order, and more through a scheduler.
_FEW_KERNELS, _IN_ORDER, _SCHEDULED = 8, 35.0, 130.0
# How much slower a loop over several axes may be within one kernel, where LLVM may unroll the
# innermost instead of vectorising it. It surely does if that is short.
_SHORT_AXIS, _MAYBE_SCALAR, _SCALAR = 8, 2, 32
_SMALL_CARRY = 4096
_FEW_RUNS = 16
_RUN_ELEMENTS = 16  # The elements of short runs that slow a kernel as much as one window does.
_SHORT_WINDOW = 4  # The elements that take as long to write as a window takes to place.


def double_buffering(carries: Iterable[Any], body: ClosedJaxpr) -> Estimate:
    """A stencil's pass and the copy after it, against the pass alone. The body is compiled twice."""
    stream = sum(STREAM * bytes_in(carry) for carry in carries)
    return Estimate(2.5 * stream, 1.5 * stream + (500 if len(body.eqns) <= 400 else math.inf))


def branching(cond: JaxprEqn, arrays: Sequence[Atom], context: Context) -> Estimate:
    """On JAX 0.10, XLA copies these into a branch and out again, unless it is a lone and simple one."""
    branches = cond.params["branches"]
    busy = sum(bool(branch.eqns) for branch in branches)
    names = [eqn.primitive.name for branch in branches for eqn in equations(branch)]
    # Of these it copies only some, which is worth preventing in a loop.
    is_nested = trips(context) > 1 and ("cond" in names or sum(n in UPDATES for n in names) > len(arrays))
    is_copied = _compat.JAX_VERSION < (0, 11) and (busy > 1 or len(branches) > 2 or is_nested)
    launch = 2 * min(fence_time(context), 120.0)
    reused, total = (sum(map(bytes_in, atoms)) for atoms in (arrays, cond.outvars))
    # Any other result needs a second buffer, from which its loop starts.
    return Estimate(launch + is_copied * STREAM * reused, launch * (1 + busy), total - reused)


def one_kernel(loop: JaxprEqn) -> Estimate:
    """Nothing is dispatched, but a loop over an array may lose its vectors, and a scatter is a loop."""
    kernels, elements, weighted, windows = _work(loop)
    after = 0.2 * weighted + 4.0 * windows + 100
    # XLA does this itself where a trip reads and writes under a kilobyte. This count is rough.
    if 8 * elements + 16 * kernels < (512 - _copied_bytes(loop)) * trips_of(loop) and not windows:
        return Estimate(after, after)
    dispatch = _IN_ORDER if kernels <= _FEW_KERNELS * trips_of(loop) else _SCHEDULED
    return Estimate(dispatch * kernels + 0.15 * weighted + SCATTERED * windows, after)


def _copied_bytes(loop: JaxprEqn) -> int:
    """For the carries that are too small for a rule to keep XLA from copying them, there and back."""
    inside = Context(bodies(loop)[-1].jaxpr)
    olds = [old for old, _ in dataflow.carries(loop) if bytes_in(old) < _SMALL_CARRY]
    readers = [(old, inside.consumers(old)) for old in olds]
    return sum(
        4 * bytes_in(old)
        for old, eqns in readers
        if any(runs(eqn, UPDATES) for eqn in eqns) and (len(eqns) > 1 or bodies(eqns[0]))
    )


class _Work(NamedTuple):
    kernels: int
    elements: int = 0
    # The elements, each counted as often as it might be slower within one kernel.
    weighted: int = 0
    windows: int = 0


def _work(eqn: JaxprEqn) -> _Work:
    """About what an equation takes when XLA dispatches its kernels one by one."""
    name = eqn.primitive.name
    if name in dataflow.HASHES:
        size = dataflow.touched(eqn)
        return _Work(60 if size > 8 else 3, 10 * size, 10 * size)
    if name == "fence":
        return _Work(1)
    if update := Update.of(eqn):
        work = _pass_over(update.values, dataflow.touched(eqn))
        if update.count == 1:
            # Many short runs are slower within a kernel, as many windows are.
            count = short_runs(update)
            windows = max(count // _SHORT_WINDOW, size_of(update.values) // _RUN_ELEMENTS)
            return work._replace(windows=windows) if count > _FEW_RUNS else work
        return _Work(
            1, work.elements, work.elements, max(update.count, size_of(update.values) // _SHORT_WINDOW)
        )
    if not (inner := bodies(eqn)):
        return _pass_over(
            eqn.invars[0] if name in dataflow.REDUCTIONS else eqn.outvars[0], dataflow.touched(eqn)
        )
    parts = [_Work(3 if name in LOOPS else 0), *(_body_work(body.jaxpr) for body in inner)]
    results = inner[0].jaxpr.jaxpr.outvars
    if name == "scan":
        parts += [_Work(1, size_of(var), size_of(var)) for var in results[_compat.scan_arity(eqn)[1] :]]
    elif name == "while" and shape_of(results[0]):  # Each lane selects its own carry.
        parts += [_pass_over(var, size_of(var)) for var in eqn.outvars]
    return _total(parts, trips_of(eqn))


@_compat.weakref_lru_cache
def _body_work(jaxpr: ClosedJaxpr) -> _Work:
    context = Context(jaxpr)
    kernels = [_work(eqn) for eqn in jaxpr.eqns if not dataflow.is_fused_away(eqn, context)]
    # A transcendental function loses most if it is not vectorised.
    costly = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name in dataflow.TRANSCENDENTAL]
    return _total(
        [
            *kernels,
            *(_Work(0, 0, _SCALAR * size_of(var)) for var in costly if dataflow.extents(var)[1:]),
        ]
    )


def _total(parts: Iterable[_Work], times: int = 1) -> _Work:
    return _Work(*(times * sum(column) for column in zip(_Work(0), *parts, strict=True)))


def _pass_over(array: Atom, elements: int) -> _Work:
    extents = dataflow.extents(array)
    weight = 1 if len(extents) < 2 else _MAYBE_SCALAR if extents[-1] >= _SHORT_AXIS else _SCALAR
    return _Work(1, elements, weight * elements)
