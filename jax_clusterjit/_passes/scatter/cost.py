"""The cost model: how long XLA's CPU back end takes for an update, before and after each rewrite.

Times are nanoseconds, fitted to ``benchmarks/sweep.py`` on two x86 cores. Only their ratios matter.
No other platform has been measured, so there only `portable` estimates count.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.regions import Write
from jax_clusterjit._passes.scatter.update import Update, has_static_shape, shape_of, size_of

MARGIN = 1.2  # The speed-up that an estimate must promise.
MEMORY_SLACK = 0.1  # The share of the memory in use that a rewrite may add.
HANDOFF = 5000.0  # To wake another thread, which XLA does for all but the smallest programs.

_TINY_PROGRAM_OPERATIONS = 4000
_WHILE_TRIPS = 32  # A guess.
_STREAM = 0.04  # For each byte of a pass over an array.
_CACHE_LINE = 64
_ARITHMETIC = 0.02  # For each operation on an element, on one thread.
_PARALLEL_BYTES = 1 << 18  # A fused loop over less runs on one thread.
_WAKE_THREADS = 25_000.0 if _compat.JAX_VERSION < (0, 12) else 15_000.0
_SCATTERED = 1.5  # For each element that a scatter writes apart from its neighbours.
_GATHERED = 0.5
_MAX_SELECTS = 32  # More would take long to compile.
_MIN_GATHERED_WRITES = 12


class Estimate(NamedTuple):
    before: float
    after: float
    # The rewrite removes work, on any back end.
    portable: bool = False
    extra_bytes: float = 0

    @property
    def saving(self) -> float:
        return self.before - self.after


def is_tiny(program: ClosedJaxpr) -> bool:
    """Whether XLA may run a program on the calling thread, but not once it has a few more selects."""
    pending, equations, operations = [program], 0, 0
    while pending:
        for eqn in pending.pop().eqns:
            pending += [body.jaxpr for body in bodies(eqn)]
            equations += 1
            if eqn.primitive.name in dataflow.ELEMENTWISE and has_static_shape(eqn.outvars[0]):
                operations += size_of(eqn.outvars[0])
            if equations > 200 or operations > _TINY_PROGRAM_OPERATIONS:
                return False
    return True


def trips(context: Context) -> int:
    """About how often a jaxpr runs in one call of the program."""
    return math.prod(map(_trips_of, dataflow.enclosing(context)))


def rank_forms(
    writes: Sequence[Write], needs_copy: bool, context: Context
) -> list[tuple[str, int, Estimate]]:
    """For each form, the length of the start of the chain for which it saves most. Best first."""
    best: dict[str, tuple[str, int, Estimate]] = {}
    for length, estimates in enumerate(_price_prefixes(writes, needs_copy, context), 1):
        for form, estimate in estimates.items():
            if form not in best or estimate.saving > best[form][2].saving:
                best[form] = form, length, estimate
    return sorted(best.values(), key=lambda entry: -entry[2].saving)


def _price_prefixes(
    writes: Sequence[Write], needs_copy: bool, context: Context
) -> Iterator[dict[str, Estimate]]:
    """For each start of a chain, an estimate for each form that might suit it."""
    first, launch = writes[0].update, _launch(context)
    size, stream = size_of(first.operand), _stream(first)
    is_carried = dataflow.carry_number(first.operand, context) is not None
    # XLA spreads a fused loop over threads, where the writes stayed on one. Waking them takes time.
    fixed = launch + _WAKE_THREADS * min(1.0, size / 20_000)
    before = stream * needs_copy
    layers = pooled = joined = held = copied_out = rolled = minor_pads = 0.0
    reads_itself = False
    for length, write in enumerate(writes, 1):
        update = write.update
        work = dataflow.expression(update.values, update.operand, context)
        reads_itself |= bool(work.self_reads)
        arithmetic = _ARITHMETIC * work.arithmetic * size_of(update.values)
        payload = _bytes(update, size_of(update.values))
        # XLA copies out what an in-place write reads from elsewhere in its own operand.
        shifted_reads = sum(regions.box_read(eqn) != write.box for eqn in work.self_reads)
        copied_out = max(copied_out, (shifted_reads + (update.count > 1)) * payload)
        before += launch + _in_place(update) + arithmetic + shifted_reads * (launch + 1.2 * _STREAM * payload)

        # LLVM gives up on a loop with several pads along its innermost axis.
        minor = write.box[-1] if write.box else range(1)
        minor_pads += minor.step == 1 and len(minor) > 1 and max(32, len(minor)) < first.shape[-1]
        layers += _layer(write, arithmetic) * max(1, minor_pads) ** 2
        layers += _holding(_slow_parts(update.values, work, _is_stretched(write)), launch)
        held += _holding(_slow_parts(update.values, work, is_branched=True), launch)
        joined += arithmetic / 2 + (_STREAM * payload if _run_bytes(update) >= 128 else math.inf)
        pooled += arithmetic / 2 + launch / 4 + _in_place(update) / 3
        # A fused loop cannot overwrite an array that it reads out of order.
        base = fixed + stream * (1.5 if is_carried and reads_itself else 1.0)
        extra = _bytes(first, size) - copied_out if reads_itself and not needs_copy else 0
        # Rolled values are all in memory at once. Before JAX 0.12, so were XLA's own copies.
        extra += rolled if _compat.JAX_VERSION >= (0, 12) else 0
        rolled += payload * any(eqn.primitive.name == "concatenate" for eqn in work.eqns)
        # Before JAX 0.12, a select that overwrites its own operand is often left unvectorised.
        is_scalar = not (needs_copy or reads_itself) and _compat.JAX_VERSION < (0, 12)
        slowdown = 2.5 if is_scalar or _bytes(first, size) < _PARALLEL_BYTES else 1.0
        estimates = {}
        if length == 1 and update.count == 1 and dataflow.uniform_value(update.operand, context) is not None:
            before = stream + layers  # XLA turns this one into a pad itself.
        if length <= _MAX_SELECTS:
            estimates["select"] = Estimate(before, base + slowdown * layers, extra_bytes=extra)
        if length > 1 and joined < math.inf:
            # XLA fuses a concatenation of a few parts. More are computed first and then copied.
            after = base + held + joined * (0.6 if length <= 4 else 1.0) + stream * is_carried
            estimates["concatenate"] = Estimate(before, after, extra_bytes=extra)
        if length >= _MIN_GATHERED_WRITES:
            after = base + launch + stream + pooled + _GATHERED * size
            estimates["gather"] = Estimate(before, after, portable=size <= 4 * length, extra_bytes=extra)
        yield estimates


def unvectorised(form: str, writes: Sequence[Write], context: Context) -> list[Atom]:
    """What goes into a chain, and is better computed in a loop of its own."""
    has_gather = form == "gather" or any(write.points is not None for write in writes)
    operands = [(writes[0].update.operand, has_gather)]
    operands += [(w.update.values, has_gather or form != "select" or _is_stretched(w)) for w in writes]
    return [
        held
        for atom, is_branched in operands
        for held in _slow_parts(atom, dataflow.expression(atom, None, context), is_branched)
    ]


def _slow_parts(atom: Atom, work: dataflow.Expression, is_branched: bool) -> list[Atom]:
    """The results within ``atom`` that would stop vectorisation, or ``atom`` if that is less to hold."""
    names = dataflow.IRREGULAR | dataflow.TRANSCENDENTAL if is_branched else dataflow.IRREGULAR
    slow: list[Atom] = [eqn.outvars[0] for eqn in work.eqns if eqn.primitive.name in names]
    return slow if sum(map(size_of, slow)) < size_of(atom) else [atom]


def _is_stretched(write: Write) -> bool:
    return any(1 < len(span) < size for span, size in zip(write.box, write.update.shape, strict=True))


def _holding(atoms: Sequence[Any], launch: float) -> float:
    return sum(launch + _STREAM * size_of(atom) * atom.aval.dtype.itemsize for atom in atoms)


def masking(updates: Sequence[Update]) -> Estimate:
    """A select reads and writes the whole array, where the masked updates touch only their windows."""
    writing = sum(map(_in_place, updates))
    masks = sum(30.0 + 0.5 * _in_place(update) for update in updates)
    return Estimate(writing + _stream(updates[0]), writing + masks, portable=_is_sparse(updates))


def undoing(updates: Sequence[Update], copies: int) -> Estimate:
    """A copy and a select, against saving and restoring the windows, and the copies that remain."""
    writing, stream = sum(map(_in_place, updates)), _stream(updates[0])
    return Estimate(writing + 2.2 * stream, 3 * writing + (0.5 + 1.5 * copies) * stream + 200 * len(updates))


def accumulation(updates: Sequence[Update]) -> Estimate:
    """Filling with zeros and adding are two passes. At worst, one copy takes their place."""
    writing, stream = sum(map(_in_place, updates)), _stream(updates[0])
    return Estimate(writing + 2.2 * stream, 1.2 * writing + stream + 30.0, portable=_is_sparse(updates))


def summing(update: Update) -> Estimate:
    return Estimate(_stream(update), _in_place(update) + 200, portable=_is_sparse([update]))


def one_hot(update: Update, needs_copy: bool, context: Context) -> Estimate:
    size, stream = size_of(update.operand), _stream(update)
    turns = update.turns
    before = 3 * _launch(context) + _in_place(update) + stream * needs_copy
    producer, consumers = context.producer(update.operand), context.consumers(update.result)
    is_between_loops = (
        producer is not None
        and producer.primitive.name in dataflow.ELEMENTWISE | {"broadcast_in_dim"}
        and context.is_used_once(update.operand)
        and context.is_used_once(update.result)
        and any(eqn.primitive.name in dataflow.ELEMENTWISE for eqn in consumers)
    )
    if turns > 2:
        return Estimate(before, before + turns * _GATHERED * size)
    if is_between_loops and update.shape[-1] >= 8:  # The compare, on 32-bit lanes, joins two passes into one.
        return Estimate(before + stream, turns * 1.3 * _STREAM * size * max(4, update.dtype.itemsize))
    return Estimate(before, turns * 0.5 * size)


def index_major(update: Update) -> Estimate:
    """Two transposes of the operand buy windows that are written as vectors."""
    window, size = math.prod(update.window), size_of(update.values)
    if _run_bytes(update) > update.dtype.itemsize or window < 8:
        return Estimate(size, 2.0 * size)
    after = (0.35 + 2 / window) * size + 0.8 * size_of(update.operand) + 200
    return Estimate(
        size, after, extra_bytes=_bytes(update, size_of(update.operand) - int(MEMORY_SLACK * size))
    )


def ordering(update: Update, reads: Sequence[JaxprEqn], context: Context) -> Estimate:
    """Fences, and reads that no longer fuse, in place of a copy of the operand."""
    if not reads:  # With no read that outlives the write, XLA copies only sometimes, and only before 0.12.
        return Estimate(_stream(update) * (_compat.JAX_VERSION < (0, 12)), 5000.0)
    results = [eqn.outvars[0] for eqn in reads]
    columns = sum(size_of(var) for var in results if shape_of(var)[-1:] == (1,))
    launch = 120.0 if trips(context) > 1 else _WAKE_THREADS / 2  # Outside a loop, kernels run side by side.
    return Estimate(_stream(update), launch + _holding(results, 120.0) + _SCATTERED * columns)


def holding_values(update: Update, work: dataflow.Expression) -> Estimate:
    """Each shifted read of the operand is copied out, where the values could be once."""
    moved = _STREAM * _bytes(update, size_of(update.values))
    launch = _WAKE_THREADS if size_of(update.values) > 10_000 else 500.0
    copies = len({regions.box_read(eqn) or id(eqn) for eqn in work.self_reads}) - 1
    return Estimate(1.2 * moved * copies, 2 * moved + launch)


def opaque_indices(update: Update) -> Estimate:
    """XLA's loop skips the lines that miss the window, but tests each element of the others."""
    # LLVM unrolls short axes, so a line runs along the last of the long ones.
    axis = max((axis for axis, size in enumerate(update.shape) if size > 16), default=0)
    is_partial = size_of(update.values) > 1 and update.window[axis] < update.shape[axis]
    tested = math.prod(update.window[:axis] + update.shape[axis:]) if is_partial else 0
    return Estimate(_in_place(update) + 0.3 * tested, _in_place(update) + 500)


def is_widened(update: Update) -> bool:
    """Whether XLA converts the whole operand to a wider float, and back, to move a few elements."""
    if update.dtype == jnp.bfloat16:
        return _compat.JAX_VERSION < (0, 11)
    return update.dtype.name.startswith("float8")


def bits(update: Update) -> Estimate:
    size = size_of(update.operand)
    return Estimate(0.3 * size + _in_place(update), 0.15 * size + _in_place(update) + 100)


def double_buffering(carries: Iterable[Any], body: ClosedJaxpr) -> Estimate:
    """A stencil's pass and the copy after it, against the pass alone. The body is compiled twice."""
    stream = sum(_STREAM * size_of(carry) * carry.aval.dtype.itemsize for carry in carries)
    return Estimate(2.5 * stream, 1.5 * stream + (500 if len(body.eqns) <= 400 else math.inf))


def one_kernel(loop: JaxprEqn) -> Estimate:
    """Nothing is dispatched, but a loop over an array may lose its vectors, and a scatter is a loop."""
    kernels, elements, windows = _work(loop)
    after = 0.2 * elements + 4.0 * windows + 100
    if elements < 64 * _trips_of(loop) and not windows:  # XLA does this itself below a kilobyte a trip.
        return Estimate(after, after)
    # XLA runs a few kernels in order, and more through a scheduler.
    dispatch = 35.0 if kernels <= 8 * _trips_of(loop) else 150.0
    return Estimate(dispatch * kernels + 0.15 * elements + _SCATTERED * windows, after)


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
    kernels, elements, windows = (_trips_of(eqn) * sum(column) for column in zip(*parts, strict=True))
    return kernels, elements, windows


def _trips_of(eqn: JaxprEqn) -> int:
    length = eqn.params.get("length")
    return 1 if eqn.primitive.name not in LOOPS else length if isinstance(length, int) else _WHILE_TRIPS


def _in_place(update: Update) -> float:
    """XLA's own update of a buffer that it may overwrite, which runs on one thread."""
    size, run = size_of(update.values), _run_bytes(update)
    payload, total = _bytes(update, size), _bytes(update, size_of(update.operand))
    is_cached = total < _PARALLEL_BYTES
    if update.count > 1:
        windows = update.count * (0.3 + 0.7 * (len(update.indexed_axes) + len(update.lanes)))
        is_strided = run == update.dtype.itemsize and size > update.count
        elements = _SCATTERED * size if is_strided else _STREAM * payload
        return windows * (0.5 if is_cached else 1.0) + _STREAM * payload + elements
    runs = payload / max(run, 1)
    touched = min(runs * max(run, _CACHE_LINE), total) * (0.6 if is_cached else 1.1)
    return _STREAM * touched + 0.3 * runs + (0 if update.is_set else 0.3 * _STREAM * payload)


def _layer(write: Write, arithmetic: float) -> float:
    """What one more write adds to a fused loop over the whole array."""
    shape, size = write.update.shape, size_of(write.update.operand)
    per_element, repeats = 0.0, 1.0
    for axis in regions.partial_axes(write.box, shape):
        span, inner = write.box[axis], math.prod(shape[axis + 1 :])
        if len(span) == 1:
            # LLVM unrolls a short innermost extent, and the compare folds away.
            is_unrolled = inner * shape[axis] <= 32
            per_element += 0.005 if is_unrolled else 0.04
            repeats *= 1 if is_unrolled else shape[axis]
        elif inner >= 16:
            per_element += 0.015
        else:
            per_element += 0.05 if span.step == 1 else 0.1 if span.step <= 4 else 0.4
    if write.points is not None:
        inner = math.prod(shape[write.point_axes[-1] + 1 :])
        per_element += _GATHERED / min(inner, 8)
        repeats *= size / size_of(write.update.values)
    return per_element * size + arithmetic * repeats


def _run_bytes(update: Update) -> int:
    """The length of the contiguous runs in a window."""
    pairs = list(zip(update.window, update.shape, strict=True))[::-1]
    whole = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return _bytes(update, math.prod(extent for extent, _ in pairs[: whole + 1]))


def _is_sparse(updates: Sequence[Update]) -> bool:
    return 8 * sum(size_of(update.values) for update in updates) <= size_of(updates[0].operand)


def _launch(context: Context) -> float:
    """To start a kernel. XLA compiles a small loop whole, and then it is nearly free."""
    in_loop = any(eqn.primitive.name in LOOPS for eqn in dataflow.enclosing(context))
    return 4.0 if in_loop and len(context.jaxpr.eqns) < 300 else 40.0


def _stream(update: Update) -> float:
    return _STREAM * _bytes(update, size_of(update.operand))


def _bytes(update: Update, elements: int) -> int:
    return elements * update.dtype.itemsize
