"""Estimates for a stencil as XLA runs it, and row by row."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.cost.chains import copied_reads
from jax_clusterjit._passes.scatter.cost.machine import (
    ARITHMETIC,
    BRANCH,
    PARALLEL_BYTES,
    SCATTERED,
    STREAM,
    WAKE_THREADS,
    Estimate,
    holding,
    in_place,
    trips,
)
from jax_clusterjit._passes.scatter.stencils.grid import Grid
from jax_clusterjit._passes.scatter.stencils.reads import Read
from jax_clusterjit._passes.scatter.stencils.terms import Stencil, Term, is_thin
from jax_clusterjit._passes.scatter.update import UPDATES, Update, bytes_in, dtype_of, shape_of, size_of

# A loop over fewer elements is better as one kernel, and a shorter vector in the forms of `chains`.
_SMALL, _MIN_TILED = 1 << 15, 100_000
_MIN_ELEMENTS = _SMALL if _compat.SPLITS_SMALL_LOOPS else _SMALL // 2
_ROW_LENGTHS, _MIN_ROWS = range(32, 1 << 16), 8  # LLVM vectorises no shorter row.
_TILE_LENGTHS, _BEST_TILE = range(64, 1 << 13), 1024
_COMPONENTS = 8  # A shorter axis holds the components of a field.
_VECTOR_LOOP = 32  # The elements of one turn. What is left of a row costs about as much again.
_LAUNCH = 150.0
_SHARED = 0.6  # The time of a loop on two threads.


class _Cost(NamedTuple):
    time: float
    # The bytes of the buffers besides the result.
    buffers: int


def grids(atom: Atom) -> list[Grid]:
    """The ways to cut an array into rows that are worth an estimate."""
    if not is_plain_array(atom.aval) or size_of(atom) < _MIN_ELEMENTS:
        return []
    shape = shape_of(atom)
    cuts = [Grid(shape, split) for split in range(1, len(shape))]
    if _MIN_TILED <= size_of(atom) < 8 * _MIN_ROWS * shape[-1] and (length := _tile_length(shape[-1])):
        cuts.append(Grid(shape, len(shape) - 1, shape[-1] // length))
    return [grid for grid in cuts if grid.length in _ROW_LENGTHS and size_of(atom) >= _MIN_ROWS * grid.length]


@functools.lru_cache
def _tile_length(size: int) -> int | None:
    """A divisor, as near to the best length as there is."""
    lengths = (length for length in _TILE_LENGTHS if size % length == 0 and size > length)
    return min(lengths, key=lambda length: abs(math.log(length / _BEST_TILE)), default=None)


def best_grid(
    stencil: Stencil,
    is_held: bool,
    is_donated: bool,
    needs_copy: Callable[[Update, Context], bool],
    context: Context,
) -> tuple[Grid, Estimate]:
    """The quickest cut into rows, and its estimate. ``is_held`` is whether the result must be in memory."""
    root = stencil.root.atom
    costs = {grid: _by_rows(stencil, grid, is_donated, context) for grid in grids(root)}
    grid = min(costs, key=lambda grid: costs[grid])
    ours, theirs = costs[grid], _as_written(stencil, needs_copy, context)
    added = [atom for atom in stencil.sources if _would_not_be_held(atom, stencil, context)]
    added += [root] * (not is_held and context.is_used_once(root) and _is_only_fused(root, context))
    extra = ours.buffers + sum(map(bytes_in, added)) - theirs.buffers
    # A small stencil must gain clearly, since its fences also change how XLA fuses its neighbours.
    after = (
        ours.time
        + holding(added, _LAUNCH)
        + WAKE_THREADS / 2 * (size_of(root) < _SMALL or bytes_in(root) < 4 * _SMALL)
    )
    return grid, Estimate(theirs.time, after, extra)


def holding_outputs(stencil: Stencil, context: Context) -> float:
    """To hold the sources that a caller would fuse into its own loops, such as a gradient's residuals."""
    producers = (context.producer(atom) for atom in stencil.sources if context.is_output(atom))
    fused = [eqn.outvars[0] for eqn in producers if eqn and eqn.primitive.name in dataflow.FUSIBLE]
    return holding(fused, _LAUNCH)


def _would_not_be_held(source: Atom, stencil: Stencil, context: Context) -> bool:
    """What XLA computes for several readers, it either repeats at some cost or holds as well."""
    return _is_only_fused(source, context) and (
        (context.is_used_once(source) and stencil.views(source) == 1)
        or bytes_in(source) > 2 * bytes_in(stencil.root.atom)
        or not dataflow.expression(source, None, context).arithmetic
    )


def _is_only_fused(atom: Atom, context: Context) -> bool:
    """Whether XLA would compute an array within its readers, and never put it in memory."""
    eqn = context.producer(atom)
    if not eqn or size_of(atom) == 1 or eqn.primitive.name in ("gather", "reshape", "squeeze"):
        return False
    is_fused = dataflow.is_fused_away(eqn, context) and not _is_unfused_join(eqn)
    return is_fused and dataflow.has_only_readers(
        atom, dataflow.FUSIBLE | dataflow.REDUCTIONS | UPDATES, context
    )


def _by_rows(stencil: Stencil, grid: Grid, is_donated: bool, context: Context) -> _Cost:
    root = stencil.root.atom
    reads = {term: Read(term, grid) for term in stencil.reads if size_of(term.atom) > 1}
    gathers = [read for read in reads.values() if read.is_gathered]
    clipped = sum(len(read.clipped_rows) for read in gathers)
    copies = [
        math.prod(read.shape) * dtype_of(term.atom).itemsize
        for term, read in reads.items()
        if not (read.is_gathered or read.is_sliced)
    ]
    merging = 6 * STREAM * sum(copies) * (len(grid.inner) > 1)  # Such a copy divides for each element.
    # XLA fuses no gather into a broadcast.
    copies += [
        math.prod(read.shape) * dtype_of(root).itemsize for read in gathers if read.shape != grid.shape
    ]
    has_carry = any(dataflow.carry_number(atom, context) is not None for atom in stencil.overwritable)
    # XLA overwrites no carry or argument that is reshaped, and copies a result to add an inner axis of one.
    if grid.rows != grid.shape and (
        has_carry or is_donated or 1 in itertools.dropwhile(lambda size: size == 1, grid.shape)
    ):
        copies.append(bytes_in(root))
    copies += [grid.length * dtype_of(root).itemsize] * clipped
    loads = sum(read.shape[-1] > 1 for read in reads.values())
    operations = 1.5 * loads + 3 * clipped + sum(map(_operations, stencil.terms))
    each_row = ARITHMETIC / 2 * operations * (grid.length + _VECTOR_LOOP) + 2 + len(gathers)
    loop = each_row * size_of(root) / grid.length + _streaming(stencil)
    # An update in place stays in one core's cache. On two threads it is at times quicker, at times slower.
    if _is_carried_in_place(stencil, reads, context):
        loop /= _SHARED
    time = _threaded(loop, (len(reads) + clipped + 1) * bytes_in(root), context)
    return _Cost(time + merging + 2 * _LAUNCH * (2 + len(copies)) + 2 * STREAM * sum(copies), sum(copies))


def _is_carried_in_place(stencil: Stencil, reads: dict[Term, Read], context: Context) -> bool:
    """Whether the stencil updates a loop's carry, and reads all of it at no other shift."""
    update = Update.of(stencil.root.eqn)
    if not update or dataflow.carry_number(update.operand, context) is None:
        return False
    return sum(term.atom is update.operand and read.shape == update.shape for term, read in reads.items()) < 2


def _operations(term: Term) -> int:
    if term.eqn is None or size_of(term.atom) == 1:
        return 0
    return dataflow.weight(term.eqn) if term.eqn.primitive.name in dataflow.ELEMENTWISE else len(term.boxes)


def _streaming(stencil: Stencil) -> float:
    """One loop over the arrays in memory."""
    most = bytes_in(stencil.root.atom)
    return STREAM / 3 * (most + sum(min(bytes_in(atom), most) for atom in stencil.sources))


def _threaded(time: float, traffic: int, context: Context) -> float:
    """XLA splits a loop over threads by the bytes that it moves. Amid many kernels they are still awake."""
    if traffic < 2 * PARALLEL_BYTES:
        return time
    is_busy = trips(context) > 1 or len(context.jaxpr.eqns) > 200
    return _SHARED * time + WAKE_THREADS / (3 if is_busy else 1)


def _as_written(stencil: Stencil, needs_copy: Callable[[Update, Context], bool], context: Context) -> _Cost:
    root, costs = stencil.root.atom, []
    if not Update.of(stencil.root.eqn):
        traffic = sum(
            min(bytes_in(term.atom), regions.volume(term.needed) * dtype_of(term.atom).itemsize)
            for term in stencil.reads
        )
        costs.append(_Cost(_threaded(_streaming(stencil), traffic + bytes_in(root), context), 0))
    for eqn in stencil.eqns:
        result, name = eqn.outvars[0], eqn.primitive.name
        if update := Update.of(eqn):
            costs.append(_updating(update, needs_copy(update, context), root, context))
        elif name in ("concatenate", "pad"):
            costs.append(_moving(eqn, stencil.views(result), result is root, context))
        elif name in dataflow.ELEMENTWISE:
            slowdown = 4 if shape_of(result)[-1:] < (_VECTOR_LOOP,) else 1
            costs.append(_Cost(ARITHMETIC / 2 * slowdown * dataflow.weight(eqn) * size_of(result), 0))
    return _Cost(*map(sum, zip(*costs, strict=True)))


def _updating(update: Update, needs_copy: bool, root: Atom, context: Context) -> _Cost:
    write, whole = regions.locate(update, context), bytes_in(update.result)
    assert write is not None
    work = dataflow.expression(update.values, update.operand, context)
    copied = sum(copied_reads(write, work))
    # From JAX 0.12, XLA copies the operand of a large update if much of it, or of the result, is also read.
    readers = [*context.consumers(update.operand), *context.consumers(update.result)]
    is_read = any(not (Update.of(eqn) or dataflow.is_small_reader(eqn, update.result)) for eqn in readers)
    needs_copy |= _compat.JAX_VERSION >= (0, 12) and is_read and not is_thin(update.values, update.result)
    time = _LAUNCH + in_place(update) + STREAM * (1.2 * copied + whole * needs_copy)
    # The forms of `chains` compute one component of a field just once. They fuse badly with its readers,
    # unless LLVM unrolls the axis.
    short = [
        axis for axis in regions.partial_axes(write.box, update.shape) if update.shape[axis] < _COMPONENTS
    ]
    if len(update.shape) - 1 in short or (short and not context.consumers(root)):
        time = STREAM * bytes_in(update.values)
    # A chain that ends before the root has a buffer of its own.
    is_apart = update.result is not root and not dataflow.has_one_reader(update.result, UPDATES, context)
    return _Cost(time, copied + bytes_in(update.values) * (update.count > 1) + whole * is_apart)


def _moving(eqn: JaxprEqn, views: int, is_root: bool, context: Context) -> _Cost:
    """What a pad or a concatenation adds to a fused loop, or takes by itself."""
    result = eqn.outvars[0]
    if _is_unfused_join(eqn):
        parts = sum(bytes_in(part) for part in eqn.invars if context.producer(part))
        time = 3 * _LAUNCH + STREAM * (0.5 * bytes_in(result) * (not is_root) + parts)
        return _Cost(time, bytes_in(result) * (not is_root))
    if any(gap for *_, gap in eqn.params.get("padding_config", ())):
        return _Cost(SCATTERED * size_of(eqn.invars[0]), 0)
    # LLVM splits a simple loop at its branches, and unrolls a short one.
    if is_root or (views == 1 and (_is_simple_join(eqn, context) or _is_unrolled(eqn))):
        return _Cost(0, 0)
    return _Cost(min(views, 2) * BRANCH * size_of(result) * (1.2 if _is_in_rows(eqn) else 0.3), 0)


def _is_unfused_join(eqn: JaxprEqn) -> bool:
    """Before JAX 0.12, XLA copies out the parts of long rows, and then joins them in another pass."""
    shape = shape_of(eqn.outvars[0])
    is_join = eqn.primitive.name == "concatenate" and len(shape) > 1 and _is_in_rows(eqn)
    return is_join and shape[-1:] >= (128,) and _compat.JAX_VERSION < (0, 12)


def _is_simple_join(eqn: JaxprEqn, context: Context) -> bool:
    """From JAX 0.12, XLA is quick at a join of whole arrays, and at one roll of an input matrix."""
    part = eqn.invars[0]
    source = dataflow.strip(part, frozenset({"slice"}), context)
    is_roll = len(shape_of(part)) == 2 and context.producer(source) is None and trips(context) == 1
    return (
        eqn.primitive.name == "concatenate" and (source is part or is_roll) and _compat.JAX_VERSION >= (0, 12)
    )


def _is_unrolled(eqn: JaxprEqn) -> bool:
    """Whether it joins short rows of whole vectors."""
    lengths = [length for part in eqn.invars for length in shape_of(part)[-1:]]
    return _is_in_rows(eqn) and len(lengths) > 1 and sum(lengths) <= 128 and not any(n % 8 for n in lengths)


def _is_in_rows(eqn: JaxprEqn) -> bool:
    return shape_of(eqn.invars[0])[-1:] != shape_of(eqn.outvars[0])[-1:]
