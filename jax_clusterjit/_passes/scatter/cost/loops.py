"""Estimates for the rules that change a whole loop."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import SCATTERED, STREAM, Estimate, trips_of
from jax_clusterjit._passes.scatter.update import Update, shape_of, size_of


def double_buffering(carries: Iterable[Any], body: ClosedJaxpr) -> Estimate:
    """A stencil's pass and the copy after it, against the pass alone. The body is compiled twice."""
    stream = sum(STREAM * size_of(carry) * carry.aval.dtype.itemsize for carry in carries)
    return Estimate(2.5 * stream, 1.5 * stream + (500 if len(body.eqns) <= 400 else math.inf))


def one_kernel(loop: JaxprEqn) -> Estimate:
    """Nothing is dispatched, but a loop over an array may lose its vectors, and a scatter is a loop."""
    kernels, elements, windows = _work(loop)
    after = 0.2 * elements + 4.0 * windows + 100
    if elements < 64 * trips_of(loop) and not windows:  # XLA does this itself below a kilobyte a trip.
        return Estimate(after, after)
    # XLA runs a few kernels in order, and more through a scheduler.
    dispatch = 35.0 if kernels <= 8 * trips_of(loop) else 150.0
    return Estimate(dispatch * kernels + 0.15 * elements + SCATTERED * windows, after)


def _work(eqn: JaxprEqn) -> tuple[float, float, float]:
    """About how many kernels an equation takes, and how many elements and scattered windows they write."""
    name = eqn.primitive.name
    if name in dataflow.HASHES:
        size = dataflow.touched(eqn)
        return (60 if size > 8 else 3), 10 * size, 0
    if not (inner := bodies(eqn)):
        if update := Update.of(eqn):
            return 1, dataflow.touched(eqn), update.count if update.count > 1 else 0
        # LLVM may unroll a short inner loop instead of vectorising it.
        is_nested = sum(size > 1 for size in shape_of(eqn.outvars[0])) > 1
        return 1, dataflow.touched(eqn) * (3 if is_nested else 1), 0
    parts = [(3 if name in LOOPS else 0, 0, 0)]
    for body in inner:
        context = Context(body.jaxpr)
        parts += [_work(e) for e in body.jaxpr.eqns if not dataflow.is_fused_away(e, context)]
    if name == "scan":
        parts += [(1, size_of(var), 0) for var in inner[0].jaxpr.jaxpr.outvars[_compat.scan_arity(eqn)[1] :]]
    elif name == "while" and shape_of(inner[0].jaxpr.jaxpr.outvars[0]):  # Each lane selects its own carry.
        parts += [(1, size_of(var), 0) for var in eqn.outvars]
    kernels, elements, windows = (trips_of(eqn) * sum(column) for column in zip(*parts, strict=True))
    return kernels, elements, windows
