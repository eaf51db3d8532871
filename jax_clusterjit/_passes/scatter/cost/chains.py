"""Estimates for each form that a chain of writes can take."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.cost.machine import (
    ARITHMETIC,
    BRANCH,
    GATHERED,
    PARALLEL_BYTES,
    STREAM,
    WAKE_THREADS,
    Estimate,
    byte_count,
    holding,
    in_place,
    launch_time,
    pass_time,
    run_bytes,
)
from jax_clusterjit._passes.scatter.regions import Write
from jax_clusterjit._passes.scatter.update import UPDATES, VECTORISED, Update, size_of

_MAX_SELECTS = 32  # More would take long to compile.
_MIN_GATHERED_WRITES = 12
_VIEWS = dataflow.RESHAPES | {"convert_element_type"}


def rank_forms(
    writes: Sequence[Write], needs_copy: bool, is_held: Callable[[Atom], bool], context: Context
) -> list[tuple[str, int, Estimate]]:
    """For each form, the length of the start of the chain for which it saves most. Best first."""
    best: dict[str, tuple[str, int, Estimate]] = {}
    first = writes[0].update
    is_pad = first.count == 1 and dataflow.uniform_value(first.operand, context) is not None
    tally = _Tally(first, needs_copy, is_pad, is_held, context)
    for length, write in enumerate(writes, 1):
        tally.add(write)
        for form, estimate in tally.estimates().items():
            if form not in best or estimate.saving > best[form][2].saving:
                best[form] = form, length, estimate
    return sorted(best.values(), key=lambda entry: -entry[2].saving)


@dataclasses.dataclass
class _Tally:
    """Running totals over the start of a chain."""

    first: Update
    needs_copy: bool
    # XLA makes a pad of the first write into a constant, and repeats it with a branch for each other.
    is_pad: bool
    is_held: Callable[[Atom], bool]
    context: Context
    writes: list[Write] = dataclasses.field(default_factory=list)
    # The time that the writes take as they are, and what they add to each form.
    as_written: float = 0
    selected: float = 0
    joined: float = 0
    pooled: float = 0
    # The time to hold values that would keep a concatenation from being vectorised.
    held: float = 0
    minor_pads: int = 0
    reads_operand: bool = False
    copied_bytes: int = 0
    rolled_bytes: int = 0
    most_rolled_bytes: int = 0

    def add(self, write: Write) -> None:
        work = dataflow.expression(write.update.values, write.update.operand, self.context)
        arithmetic = ARITHMETIC * work.arithmetic * size_of(write.update.values)
        self._add_to_forms(write, work, arithmetic)
        self._add_as_written(write, work, arithmetic)
        self.writes.append(write)

    def _add_as_written(self, write: Write, work: dataflow.Expression, arithmetic: float) -> None:
        update, launch = write.update, launch_time(self.context)
        payload = byte_count(update, size_of(update.values))
        shifted = copied_reads(write, work)
        copied = sum(shifted)
        self.copied_bytes = max(self.copied_bytes, copied + payload * (update.count > 1))
        self.as_written += launch * (1 + len(shifted)) + in_place(update) + arithmetic + 1.2 * STREAM * copied
        if write.rounds > 1:  # A sum by rows: its values are held either way, and each waits for the last.
            self.as_written += holding([update.values], launch) + 0.3 * update.count
        self.reads_operand |= not all(map(self._reads_earlier_values, work.self_reads))
        # It copies all of an array that is still read after the first write into it.
        if self.writes and any(atom is self.first.operand for eqn in work.eqns for atom in eqn.invars):
            self.needs_copy = True
        if self.is_pad:
            if not self.writes:
                self.as_written = self.selected
            elif len(self.writes) < 8 and self.first.window[-1:] != update.shape[-1:]:
                self.as_written += BRANCH * size_of(update.operand)

    def _add_to_forms(self, write: Write, work: dataflow.Expression, arithmetic: float) -> None:
        update, launch = write.update, launch_time(self.context)
        payload = byte_count(update, size_of(update.values))
        is_step = self.writes and _rolled_step(self.writes[-1], write, self.context)
        if not is_step and any(eqn.primitive.name == "concatenate" for eqn in work.eqns):
            self.rolled_bytes += payload
            self.most_rolled_bytes = max(self.most_rolled_bytes, payload)
        # LLVM gives up on a loop with several pads along its innermost axis.
        minor = write.box[-1] if write.box else range(1)
        self.minor_pads += minor.step == 1 and len(minor) > 1 and max(32, len(minor)) < update.shape[-1]
        self.selected += _layer(write, arithmetic) * max(1, self.minor_pads) ** 2
        self.selected += holding(_slow_parts(update.values, work, _is_stretched(write)), launch)
        self.held += holding(_slow_parts(update.values, work, is_branched=True), launch)
        is_slab = run_bytes(update) >= 128 or (len(update.shape) == 1 and len(self.writes) < 4)
        self.joined += arithmetic / 2 + (STREAM * payload if is_slab else math.inf)
        self.pooled += arithmetic / 2 + launch / 4 + in_place(update) / 3

    def estimates(self) -> dict[str, Estimate]:
        """An estimate for each form that might suit the writes so far."""
        first, length, launch = self.first, len(self.writes), launch_time(self.context)
        size, stream = size_of(first.operand), pass_time(first)
        before = stream * self.needs_copy + self.as_written
        result, extra = self.writes[-1].update.result, self._extra_bytes()
        if dataflow.has_one_reader(result, dataflow.ELEMENTWISE, self.context):
            if not self.is_held(result):  # The reader of a fused form needs no pass of its own.
                before += stream
            elif self.is_pad and all(write.update.count == 1 for write in self.writes):
                extra = byte_count(first, size)  # XLA's pad needs no buffer, but a held form does.
        is_carried = dataflow.carry_number(first.operand, self.context) is not None
        # XLA spreads a fused loop over threads, where the writes stayed on one. Waking them takes time.
        base = launch + WAKE_THREADS * min(1.0, size * self.writes[-1].rounds / 20_000)
        base += stream * (1.5 if is_carried and self.reads_operand else 1.0)
        # From JAX 0.11, a gather that is held for a further update is copied into that one's layout.
        if self.writes[-1].points is not None and dataflow.has_one_reader(result, UPDATES, self.context):
            base += 2 * stream * (_compat.JAX_VERSION >= (0, 11))
        afters = {}
        if length <= _MAX_SELECTS:
            afters["select"] = base + self._select_slowdown() * self.selected
        if length > 1 and self.joined < math.inf:
            # XLA fuses a concatenation of a few parts. More are computed first and then copied.
            afters["concatenate"] = (
                base + self.held + self.joined * (0.6 if length <= 4 else 1.0) + stream * is_carried
            )
            # From JAX 0.12, so are parts of rows.
            is_in_rows = len(first.shape) > 1 and first.window[-1] < first.shape[-1]
            afters["concatenate"] += stream * (is_in_rows and _compat.JAX_VERSION >= (0, 12))
        are_large_slabs = self.joined < math.inf and stream > STREAM * PARALLEL_BYTES
        if length >= _MIN_GATHERED_WRITES and not are_large_slabs:
            afters["gather"] = base + launch + stream + self.pooled + GATHERED * size
        return {form: Estimate(before, after, extra) for form, after in afters.items()}

    def _select_slowdown(self) -> float:
        dtype = self.first.dtype
        if dtype.kind == "c":  # No form is vectorised, and the pads of a stencil then cost most.
            return 30.0 if self._is_partial_stencil() else 0.5
        spans = (pair for write in self.writes for pair in zip(write.box, self.first.shape, strict=True))
        if dtype not in VECTORISED and any(span.step == 1 and 1 < len(span) < size for span, size in spans):
            return 30.0  # Nor is arithmetic on narrow floats, within a pad.
        if all(write.rounds > 1 for write in self.writes):  # Its gathers are priced as scalar already.
            return 1.0
        # Before JAX 0.12, a select that overwrites its own operand is often left unvectorised.
        is_scalar = not (self.needs_copy or self.reads_operand) and _compat.JAX_VERSION < (0, 12)
        slowdown = 2.5 if is_scalar or pass_time(self.first) < STREAM * PARALLEL_BYTES else 1.0
        return slowdown * (2 if dtype.itemsize < 4 else 1)  # Its masks are as wide as ever.

    def _is_partial_stencil(self) -> bool:
        is_partial = sum(size_of(write.update.values) for write in self.writes) < size_of(self.first.operand)
        return is_partial and (self.reads_operand or self.is_pad) and any(map(_is_stretched, self.writes))

    def _extra_bytes(self) -> float:
        # A fused loop cannot overwrite an array that it reads out of order.
        whole = byte_count(self.first, size_of(self.first.operand))
        second_buffer = whole - self.copied_bytes if self.reads_operand and not self.needs_copy else 0
        # Rolled values are all in memory at once. Before JAX 0.12, so were XLA's own copies.
        rolled = self.rolled_bytes - self.most_rolled_bytes if _compat.JAX_VERSION >= (0, 12) else 0
        return second_buffer + rolled

    def _reads_earlier_values(self, read: JaxprEqn) -> bool:
        box = regions.box_read(read)
        recent = (write for write in self.writes[-_MAX_SELECTS:] if write.update.is_set)
        return box is not None and any(regions.relative_to(write.box, box) for write in recent)


def copied_reads(write: Write, work: dataflow.Expression) -> list[int]:
    """XLA copies out what an in-place write reads from elsewhere in its own operand. These are the bytes."""
    shifted = [eqn.outvars[0] for eqn in work.self_reads if regions.box_read(eqn) != write.box]
    return [byte_count(write.update, min(size_of(write.update.values), size_of(var))) for var in shifted]


def unvectorised(form: str, writes: Sequence[Write], context: Context) -> list[Atom]:
    """What goes into a chain, and is better computed in a loop of its own."""
    has_gather = form == "gather" or any(write.points is not None for write in writes)
    operands = [(writes[0].update.operand, has_gather)]
    operands += [(w.update.values, has_gather or form != "select" or _is_stretched(w)) for w in writes]
    held = [
        held
        for atom, is_branched in operands
        for held in _slow_parts(atom, dataflow.expression(atom, None, context), is_branched)
    ]
    return held + [atom for pair in itertools.pairwise(writes) for atom in _rolled_step(*pair, context)]


def _rolled_step(earlier: Write, later: Write, context: Context) -> list[Atom]:
    """The values of one write, if the next rolls them. XLA would repeat all earlier steps for each."""
    source = dataflow.strip(earlier.update.values, _VIEWS, context)
    if sum(eqn.primitive.name == "slice" for eqn in context.consumers(source)) < 2:
        return []
    work = dataflow.expression(later.update.values, source, context)
    return (
        [source] if work.self_reads and any(eqn.primitive.name == "concatenate" for eqn in work.eqns) else []
    )


def _slow_parts(atom: Atom, work: dataflow.Expression, is_branched: bool) -> list[Atom]:
    """The results within ``atom`` that would stop vectorisation, or ``atom`` if that is less to hold."""
    names = dataflow.IRREGULAR | dataflow.TRANSCENDENTAL if is_branched else dataflow.IRREGULAR
    slow: list[Atom] = [eqn.outvars[0] for eqn in work.eqns if eqn.primitive.name in names]
    return slow if sum(map(size_of, slow)) < size_of(atom) else [atom]


def _is_stretched(write: Write) -> bool:
    return any(1 < len(span) < size for span, size in zip(write.box, write.update.shape, strict=True))


def _layer(write: Write, arithmetic: float) -> float:
    """What one more write adds to a fused loop over the whole array."""
    shape, size = write.update.shape, size_of(write.update.operand)
    per_element, repeats = 0.0, 1.0
    for axis in regions.partial_axes(write.box, shape):
        span, inner = write.box[axis], math.prod(shape[axis + 1 :])
        if len(span) == 1:
            # LLVM unrolls a short innermost extent, and the compare folds away.
            is_unrolled = inner * shape[axis] <= 32
            per_element += 0.005 if is_unrolled else 0.04 if inner < 32 else 0.015
            repeats *= 1 if is_unrolled else shape[axis]
        elif inner >= 8:
            per_element += 0.015
        elif span.step == 1:  # A pad costs most in a short loop, or one with no other around it.
            per_element += 0.25 if size == shape[axis] or shape[axis] < 16 else 0.05
        else:
            per_element += 0.1 if span.step <= 4 else 0.4
    if write.points is not None:
        inner = math.prod(shape[write.point_axes[-1] + 1 :])
        per_element += write.rounds * GATHERED / min(inner, 8 if write.rounds == 1 else 1.4)
        repeats *= write.rounds * size / size_of(write.update.values)
    return per_element * size + arithmetic * repeats
