"""What XLA's GPU back end takes for an update, in nanoseconds, fitted on an H100.

A kernel is bound by memory or by its launch. XLA weighs each fusion itself, so no rewrite holds a value.
"""

import math
from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.cost.machine import Estimate, run_bytes
from jax_clusterjit._passes.scatter.regions import Write
from jax_clusterjit._passes.scatter.update import Update, bytes_in, size_of

BYTE = 0.00036  # To read or write one.
_SCATTERED = 0.04  # For each element that a scatter writes.
LAUNCH = 1500.0  # Of a kernel within a CUDA graph.
QUESTION = 24_000.0  # For the host to learn from the device whether a loop goes on.
_SECTOR = 32  # The fewest bytes that the device moves.
SPARE_BYTES = 1 << 20
_MAX_SELECTS = 32


def rank_forms(
    writes: Sequence[Write], needs_copy: bool, is_held: Callable[[Atom], bool], context: Context
) -> list[tuple[str, int, Estimate]]:
    """An estimate for each form of the whole chain. Best first."""
    first, last, length = writes[0].update, writes[-1].update, len(writes)
    is_read = any(eqn.primitive.name in dataflow.FUSIBLE for eqn in context.consumers(last.result))
    is_fused = is_read and not context.is_output(last.result)
    # XLA repeats an update within its readers, and so must copy the carry that it overwrites.
    is_copied = needs_copy or (is_read and dataflow.carry_number(first.operand, context) is not None)
    before, copied = (LAUNCH + _pass(first)) * is_copied, 0
    for write in writes:
        update, work = write.update, dataflow.expression(write.update.values, write.update.operand, context)
        # It copies out what an in-place write reads from elsewhere in its own operand.
        shifted = [bytes_in(eqn.outvars[0]) for eqn in work.self_reads if regions.box_read(eqn) != write.box]
        before += in_place(update) + sum(LAUNCH + 2 * BYTE * size for size in shifted)
        copied = max(copied, sum(shifted))
    is_pad = dataflow.uniform_value(first.operand, context) is not None
    if any(write.rounds > 1 for write in writes):
        return []  # The device adds these atomically.
    if is_fused and (is_pad or not copied) and all(write.update.count == 1 for write in writes):
        return []  # XLA computes these within their readers.
    tables = sum(write.points is not None for write in writes)
    passes = {"select": 0.9 + 0.12 * length + 0.5 * tables} if length <= _MAX_SELECTS else {}
    passes |= {"concatenate": 1.6 + is_fused} if length > 4 else {}
    passes |= {"gather": 3.0} if length > _MAX_SELECTS else {}
    # A fused loop cannot overwrite an array that it reads out of order.
    extra = bytes_in(first.operand) - copied - SPARE_BYTES if copied and not needs_copy else 0
    return [
        (form, length, Estimate(before, LAUNCH + passes[form] * _pass(first), extra_bytes=extra))
        for form in sorted(passes, key=passes.__getitem__)
    ]


def masking(updates: Sequence[Update]) -> Estimate:
    """A copy and a select, against a kernel that computes the masked indices."""
    writing = sum(map(in_place, updates))
    return Estimate(writing + 2.5 * _pass(updates[0]), writing + LAUNCH)


def undoing(updates: Sequence[Update], copies: int, context: Context) -> Estimate:
    """A copy and a select, against saving and restoring the windows, and the copies that remain."""
    writing, one_pass = sum(map(in_place, updates)), _pass(updates[0])
    return Estimate(writing + 2.5 * one_pass, 3 * writing + (0.5 + 1.5 * copies) * one_pass)


def accumulation(updates: Sequence[Update], tests_factor: bool) -> Estimate:
    """Filling with zeros and adding are two passes. At worst, one copy takes their place."""
    writing, one_pass = sum(map(in_place, updates)), _pass(updates[0])
    after = writing + one_pass + LAUNCH + 5 * QUESTION * tests_factor
    return Estimate(writing + 2 * one_pass + LAUNCH, after)


def summing(update: Update) -> Estimate:
    return Estimate(_pass(update), in_place(update) + LAUNCH)


def one_hot(update: Update, needs_copy: bool, context: Context) -> Estimate:
    """A scatter fuses with nothing after it, and a select does. On large arrays that was no steady gain."""
    fusions = needs_copy + dataflow.is_fused_into_reader(update.result, context)
    before = in_place(update) + fusions * (LAUNCH + _pass(update))
    after = LAUNCH + update.turns * _pass(update)
    return Estimate(before, after if update.turns <= 2 and _pass(update) < 2 * LAUNCH else math.inf)


def ordering(array: Atom, reads: Sequence[JaxprEqn], context: Context) -> Estimate:
    """A kernel for each read, in place of a copy. Outside a loop, XLA rather fuses the update."""
    in_loop = context.caller is not None and context.caller.primitive.name in LOOPS
    held = sum(LAUNCH + 2 * BYTE * bytes_in(eqn.outvars[0]) for eqn in reads)
    return Estimate(2 * BYTE * bytes_in(array) * in_loop, LAUNCH + held)


def in_place(update: Update) -> float:
    payload, run = bytes_in(update.values), max(1, run_bytes(update))
    touched = min(payload * max(1.0, _SECTOR / run), bytes_in(update.operand))
    return (
        LAUNCH
        + 2 * BYTE * touched
        + _SCATTERED * size_of(update.values) * (update.count > 1) / min(run / 4, 8)
    )


def _pass(update: Update) -> float:
    return 2 * BYTE * bytes_in(update.operand)
