"""Estimates for the rules that change one update, or a few together."""

import math
from collections.abc import Collection, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.cost.machine import (
    ARITHMETIC,
    GATHERED,
    SCATTERED,
    STREAM,
    WAKE_THREADS,
    Estimate,
    byte_count,
    fence_time,
    holding,
    in_place,
    launch_time,
    pass_time,
    run_bytes,
    short_runs,
    trips,
)
from jax_clusterjit._passes.scatter.update import Update, bytes_in, dtype_of, shape_of, size_of

Padding = Sequence[tuple[int, ...]]

_RECYCLED_BYTES = 1 << 25  # The allocator keeps no larger block for reuse.
_MAX_TURNS = 32  # More would take long to compile.
_STREAMED_BYTES = 1 << 19


def masking(updates: Sequence[Update]) -> Estimate:
    """A select reads and writes the whole array, where the masked updates touch only their windows."""
    writing = sum(map(in_place, updates))
    masks = sum(30.0 + 0.5 * in_place(update) for update in updates)
    return Estimate(writing + pass_time(updates[0]), writing + masks)


def undoing(updates: Sequence[Update], copies: int, context: Context) -> Estimate:
    """A copy and a select, against saving and restoring the windows, and the copies that remain."""
    writing, stream = sum(map(in_place, updates)), pass_time(updates[0])
    # It gains only if the reads are then ordered too.
    fences = min(fence_time(context), 120.0) * (
        3 * len(updates) + 2 * len(context.consumers(updates[-1].operand))
    )
    return Estimate(writing + 2.2 * stream, 3 * writing + (0.5 + 1.5 * copies) * stream + fences)


def nesting(updates: Sequence[Update]) -> Estimate:
    """Writing a layer back, against a few more indices."""
    return Estimate(pass_time(updates[0]), sum(300 + in_place(update) for update in updates))


def accumulation(updates: Sequence[Update], tests_factor: bool) -> Estimate:
    """Filling with zeros and adding are two passes. At worst, one copy takes their place."""
    writing, stream = sum(map(in_place, updates)), pass_time(updates[0])
    return Estimate(writing + 2.2 * stream, (1.2 + tests_factor) * writing + stream + 30 + 60 * tests_factor)


def summing(update: Update) -> Estimate:
    return Estimate(pass_time(update), in_place(update) + 200)


def one_hot(update: Update, needs_copy: bool, context: Context) -> Estimate:
    size, stream = size_of(update.operand), pass_time(update)
    turns = update.turns
    before = 3 * launch_time(context) + in_place(update) + stream * needs_copy
    producer, consumers = context.producer(update.operand), context.consumers(update.result)
    is_between_loops = (
        producer is not None
        and producer.primitive.name in dataflow.ELEMENTWISE | {"broadcast_in_dim"}
        and context.is_used_once(update.operand)
        and dataflow.has_one_reader(update.result, dataflow.ELEMENTWISE, context)
    )
    # XLA itself scatters into whatever an update of zeros is added to.
    if dataflow.uniform_value(update.operand, context) == 0 and not update.is_set:
        is_between_loops &= not any(eqn.primitive.name in ("add", "add_any") for eqn in consumers)
    if turns > 2:
        return Estimate(before, before + turns * GATHERED * size)
    if is_between_loops and update.shape[-1] >= 8:  # The compare, on 32-bit lanes, joins two passes into one.
        return Estimate(before + stream, turns * 1.3 * STREAM * size * max(4, update.dtype.itemsize))
    return Estimate(before, turns * 0.5 * size)


def one_window(update: Update) -> Estimate:
    """XLA joins the indices in one kernel and tests them in another. Many kernels need its scheduler."""
    is_dispatched = byte_count(update, size_of(update.values)) >= 64  # A loop of less is one kernel already.
    common = in_place(update) + 100
    # LLVM may vectorise a window of many short runs worse once it sees the index.
    return Estimate(
        common + 200 * is_dispatched, common + 0.3 * size_of(update.values) * (short_runs(update) > 1)
    )


def flat_indices(update: Update) -> Estimate:
    """XLA interleaves the components of the indices in memory, and then tests each.

    The reshapes of the operand may cost it a copy, or keep it from fusing.
    """
    components = len(update.indexed_axes) + len(update.lanes)
    moved = STREAM * byte_count(update, size_of(update.values))
    return Estimate(
        moved + (0.6 + 1.1 * components) * update.count,
        moved + 1.7 * update.count + 3 * pass_time(update) + WAKE_THREADS,
    )


def comparing_bits(update: Update) -> Estimate:
    """On JAX 0.10, a maximum of floats takes as long for a vector as for its elements one by one."""
    size = size_of(update.values)
    is_slow = _compat.JAX_VERSION < (0, 11) and update.count > 1 and run_bytes(update) % 16 == 0
    return Estimate(in_place(update) + 0.4 * size * is_slow, in_place(update) + 2000)


def index_major(update: Update) -> Estimate:
    """Two transposes of the operand buy windows that are written as vectors."""
    window, size = math.prod(update.window), size_of(update.values)
    if run_bytes(update) > update.dtype.itemsize or window < 8:
        return Estimate(size, 2.0 * size)
    after = (0.35 + 2 / window) * size + 0.8 * size_of(update.operand) + 200
    return Estimate(size, after, extra_bytes=byte_count(update, size_of(update.operand) - size // 10))


def streamed_rows(update: Update) -> int:
    """How many rows of the values fit in a core's cache."""
    return max(2, _STREAMED_BYTES * update.batch[0] // byte_count(update, size_of(update.values)))


def streaming(update: Update, eqns: Sequence[JaxprEqn], sliced: Sequence[Atom]) -> Estimate:
    """The system zeroes a huge buffer anew on each call. Rows cut from one as large save nothing."""
    products = [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
    buffers = {update.values, *(atom for eqn in products for atom in (eqn.invars[0], *eqn.outvars))}
    sizes = [byte_count(update, size_of(atom)) for atom in buffers - {*sliced}]
    work = in_place(update) + STREAM * sum(sizes) + ARITHMETIC * sum(map(dataflow.touched, eqns))
    zeroing = 0.4 * sum(size for size in sizes if size > _RECYCLED_BYTES)
    return Estimate(work + zeroing, 1.3 * work + 5 * holding(sliced, 0))


def folding(elements: int) -> Estimate:
    """A scatter or a running sum, against reading its result."""
    return Estimate(2 * SCATTERED * elements, 200 + 0.2 * elements)


def pulling(
    update: Update, eqns: Sequence[JaxprEqn], looked_up: int, turns: int, context: Context
) -> Estimate:
    """Every row takes as many ``turns`` as the fullest. A narrow one is not vectorised among its gathers."""
    if turns > _MAX_TURNS or any(dataflow.touched(eqn) > size_of(update.values) for eqn in eqns):
        return Estimate(1, 1)
    width, gathers = math.prod(update.window), sum(eqn.primitive.name == "gather" for eqn in eqns)
    operations = sum(dataflow.weight(eqn) for eqn in eqns if eqn.primitive.name != "gather") * width
    stream, slots = STREAM * byte_count(update, width), turns * update.shape[0]
    before = update.count * (SCATTERED + 0.6 * gathers + 3 * stream + ARITHMETIC * operations)
    if width < 8:
        each = 0.8 * (gathers + looked_up) * width + 0.15 * operations
    else:
        each = (gathers + looked_up) * (1 + stream / 2) + ARITHMETIC * operations
    return Estimate(before, slots * each + 10_000 / max(trips(context), 1) + launch_time(context))


def ordering(array: Atom, reads: Sequence[JaxprEqn], context: Context) -> Estimate:
    """Fences, and reads that no longer fuse, in place of a copy of the array."""
    if not reads:  # With no read that outlives the write, XLA copies only sometimes.
        return Estimate(STREAM * bytes_in(array), min(5000.0, 4 * fence_time(context)))
    return Estimate(STREAM * bytes_in(array), holding_reads(reads, fence_time(context)))


def holding_reads(reads: Sequence[JaxprEqn], launch: float) -> float:
    results = [eqn.outvars[0] for eqn in reads]
    columns = sum(size_of(var) for var in results if shape_of(var)[-1:] == (1,))
    # The indices of a gather are joined and clipped in two more kernels.
    gathered = [
        eqn.invars[1] for eqn in reads if eqn.primitive.name == "gather" and size_of(eqn.invars[1]) > 32
    ]
    return launch + holding([*results, *gathered, *gathered], min(launch, 120.0)) + SCATTERED * columns


def opaque_indices(update: Update, reads_window: bool) -> Estimate:
    """XLA's loop skips the lines that miss the window, but tests each element of the others."""
    # LLVM unrolls short axes, so a line runs along the last of the long ones.
    axis = max((axis for axis, size in enumerate(update.shape) if size > 16), default=0)
    # It peels off a single element that the window leaves out, and a few at either end of a plain set.
    least, most = (1, update.shape[axis] - 2) if reads_window else (4, update.shape[axis] - 4)
    is_partial = size_of(update.values) > 1 and least <= update.window[axis] <= most
    tested = math.prod(update.window[:axis] + update.shape[axis:]) if is_partial else 0
    return Estimate(in_place(update) + 0.3 * tested, in_place(update) + 500)


def shifting(update: Update, is_gathered: bool, context: Context) -> Estimate:
    """Each device gathers the whole operand, and copies out each shifted read of it."""
    work, stream = dataflow.expression(update.values, update.operand, context), pass_time(update)
    copies = max(0, len({regions.box_read(eqn) for eqn in work.self_reads} - {None}) - 1)
    # LLVM does not vectorise a transcendental function of padded arrays.
    is_scalar = any(eqn.primitive.name in dataflow.TRANSCENDENTAL for eqn in work.eqns)
    if is_gathered:
        return Estimate(
            in_place(update) + (4 + copies) * stream + WAKE_THREADS, 1.5 * (stream + WAKE_THREADS)
        )
    return Estimate(in_place(update) + copies * stream, (8 if is_scalar else 3) * stream + 2 * WAKE_THREADS)


def shared_pad(array: Atom, paddings: Collection[Padding], widest: Padding, is_free: bool) -> Estimate:
    """A pass for each pad, against one and a few more loads in the loop that sums them."""

    def one_pass(padding: Padding) -> float:
        extents = (low + size + high for size, (low, high, _) in zip(shape_of(array), padding, strict=True))
        return 500 + STREAM * math.prod(extents) * dtype_of(array).itemsize

    before, extra = sum(map(one_pass, paddings)), bytes_in(array)
    return Estimate(before, 1.3 * one_pass(widest) + 0.25 * before + 2000, 0 if is_free else extra)


def are_slow_to_fuse(paddings: Collection[Padding]) -> bool:
    """From JAX 0.12, a loop with several pads along its innermost axis is not vectorised."""
    return _compat.JAX_VERSION >= (0, 12) and len({tuple(padding[-1:]) for padding in paddings}) > 2


def is_widened(update: Update) -> bool:
    """Whether XLA converts the whole operand to a wider float, and back, to move a few elements."""
    if update.dtype == jnp.bfloat16:
        return _compat.JAX_VERSION < (0, 11)
    return update.dtype.name.startswith("float8")


def bits(update: Update) -> Estimate:
    size = size_of(update.operand)
    return Estimate(0.3 * size + in_place(update), 0.15 * size + in_place(update) + 100)
