"""Estimates for a loop over all its lanes at once, against blocks of them with the lanes innermost."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from jax.extend.core import JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.context import variables
from jax_clusterjit._passes.scatter import dataflow
from jax_clusterjit._passes.scatter.cost.machine import CACHE_LINE, STREAM, Estimate, trips_of
from jax_clusterjit._passes.scatter.update import UPDATES, Update, dtype_of, shape_of, size_of

_Lanes = Mapping[Var, int]

# The most lanes in a block, from the best. One must also fit in the memory that a rewrite may add.
BLOCK_SIZES = (160, 96, 40, 24, 16)

_VECTOR, _LONG_ROW = 8, 32
_SHARED_BY_THREADS = 1 << 14  # The elements of a kernel for each thread that XLA gives it.
_SAME_SET = 512  # Rows a multiple of this many bytes apart evict one another from the cache.
_MISSES = ((1 << 16, 0.3), (1 << 19, 0.4))  # For each cache, its bytes and the time of a miss.
_FEW_TRIPS = 6  # A ``while`` may not run long enough to repay the transposes.
_SCALAR_CALLS = frozenset({"atan2", "cos", "pow", "sin"})
_JOINS = frozenset({"concatenate", "pad", "rev", "stack"})


class Work(NamedTuple):
    before: float = 0
    after: float = 0
    # What each block takes again, whatever its size.
    per_block: float = 0


def block_size(count: int, most: int) -> int:
    """Whole vectors, about as many in each block. Rows of 64 would evict one another from the cache."""
    size = math.ceil(count / math.ceil(count / most) / _VECTOR) * _VECTOR
    return min(count, size + _VECTOR * (size % 64 == 0))


def blocks(work: Work, crossing: int, count: int, size: int) -> Estimate:
    """``crossing`` elements are transposed into a block or out of one."""
    number = math.ceil(count / size)
    # LLVM unrolls a loop over few lanes, where it would vectorise a longer one.
    each = work.after * max(1.0, 96 / size) + 0.62 * crossing
    return Estimate(work.before + 0.3 * crossing, 14_000 + number * (each * size / count + work.per_block))


def work(steps: Iterable[tuple[JaxprEqn, _Lanes]], context: Context) -> Work:
    parts = [part for eqn, lanes in steps for part in _parts(eqn, lanes, context, 1)]
    return Work(*map(sum, zip(*parts, strict=True)))


def _parts(eqn: JaxprEqn, lanes: _Lanes, context: Context, trips: int) -> Iterator[Work]:
    if not (inner := bodies(eqn)):
        launch = Work(per_block=2.5 * (not dataflow.is_fused_away(eqn, context)))
        yield from (Work(*(trips * time for time in part)) for part in (launch, _operation(eqn, lanes)))
    if eqn.primitive.name == "scan":
        consts, carried = _compat.scan_arity(eqn)
        sequences = (*eqn.invars[consts + carried :], *eqn.outvars[carried:])
        for var in filter(lanes.__contains__, variables(sequences)):
            # It is transposed outside the loop, and slowly if its rows are of a few elements.
            is_ragged = 1 < math.prod(shape_of(var)[lanes[var] + 1 :]) < _VECTOR
            yield Work(trips * size_of(var) * (0.3 if is_ragged else 0.1))
    trips *= _FEW_TRIPS if eqn.primitive.name == "while" else trips_of(eqn)
    for body in inner:
        yield Work(per_block=4.0 * trips)
        inside = Context(body.jaxpr)
        for step in body.jaxpr.eqns:
            yield from _parts(step, lanes, inside, trips)


def _operation(eqn: JaxprEqn, lanes: _Lanes) -> Work:
    name, result, size = eqn.primitive.name, eqn.outvars[0], dataflow.touched(eqn)
    if result not in lanes:
        time = size * (5.0 if name in dataflow.HASHES | _SCALAR_CALLS else 0.3)
        return Work(before=time, per_block=time)
    if name in UPDATES | dataflow.READS:
        return _access(eqn, lanes)
    # XLA vectorises along the last axis, unless that is short and no lanes.
    is_short = [n for n in shape_of(result)[lanes[result] :] if n > 1][-1] < _LONG_ROW
    if name in dataflow.HASHES | _SCALAR_CALLS:
        before, after = 6.0, 7.0
    elif name in dataflow.ELEMENTWISE:
        before, after = dataflow.weight(eqn) * (0.047 if is_short else 0.014), dataflow.weight(eqn) * 0.022
    elif name == "dot_general":
        before, after = 0.05 + 0.8 * size_of(result) / size, 0.17
    elif name in dataflow.REDUCTIONS:
        before, after = 0.1 + 0.5 * size_of(result) / size, 0.45 if name.startswith("arg") else 0.12
    elif name in _JOINS:
        before, after = (0.14, 0.03) if is_short else (0.0, 0.17)
    else:
        before, after = (0.3, 0.0) if name == "transpose" else (0.0, 0.5 * name.startswith("cum"))
    # A block has one thread.
    threads = min(os.cpu_count() or 1, max(1.0, size / _SHARED_BY_THREADS))
    return Work(before * size / (0.3 + 0.7 * threads), after * size)


def _access(eqn: JaxprEqn, lanes: _Lanes) -> Work:
    """One with indices for each lane is no longer contiguous. Any other no longer strides over the lanes."""
    array, update = eqn.invars[0], Update.of(eqn)
    size = size_of(update.values if update else eqn.outvars[0])
    if "dimension_numbers" in eqn.params and _has_lanes(eqn.invars[1], lanes):
        return Work(1.5 * size, 2.4 * size)
    shape = shape_of(array)
    window = update.window if update else eqn.params.get("slice_sizes", shape_of(eqn.outvars[0]))
    cut = [axis for axis, extent in enumerate(window) if extent < shape[axis]]
    if not (_has_lanes(array, lanes) and cut and cut[-1] > lanes[array]):
        return Work(STREAM * size, STREAM * size)
    run, stride = math.prod(window[cut[-1] :]), math.prod(shape[cut[-1] :]) * dtype_of(array).itemsize
    runs = max(shape[lanes[array]], size / run * (run == 1))
    touched = runs * min(stride, CACHE_LINE)
    misses = 1.3 if stride % _SAME_SET == 0 else sum(time for cache, time in _MISSES if touched > cache)
    return Work(STREAM * size + runs * ((1.0 if update else 0.05) + misses), STREAM * size)


def _has_lanes(atom: Atom, lanes: _Lanes) -> TypeGuard[Var]:
    return isinstance(atom, Var) and atom in lanes
