"""What XLA's GPU back end takes, in nanoseconds, fitted on an H100.

A kernel is bound by memory or by its launch. XLA weighs each fusion itself, so no rewrite holds a value.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._ir.bodies import CALLS, LOOPS, bodies
from jax_clusterjit._passes.scatter import dataflow, regions
from jax_clusterjit._passes.scatter.cost.machine import Estimate, run_bytes
from jax_clusterjit._passes.scatter.regions import Write
from jax_clusterjit._passes.scatter.update import UPDATES, Update, bytes_in, has_static_shape, size_of

_BYTE = 0.00036  # To read or write one.
_SCATTERED = 0.04  # For each element that a scatter writes.
_TERM = 0.00005  # For each term of a matrix product.
_LAUNCH = 1500.0  # Of a kernel within a CUDA graph.
_TRIP = 8000.0  # To start a trip of a loop from the host.
_QUESTION = 24_000.0  # For the host to learn from the device whether a loop goes on.
_SECTOR = 32  # The fewest bytes that the device moves.
_SPARE_BYTES = 1 << 20
_HELD_BYTES = 1 << 17

_MAX_SELECTS = 32
_GRAPH_KERNELS = 5  # XLA makes no graph of fewer, and the host then takes longer to launch them.
_UNROLLED_KERNELS, _UNROLLED_EQUATIONS, _MAX_STEPS = 48, 1200, 8
_HASH_EQUATIONS = 100  # What a hash function is lowered to.
_FREE = {"bitcast_convert_type", "fence", "random_unwrap", "random_wrap", "split", "unstack"}
_PRICED = dataflow.FUSIBLE | dataflow.REDUCTIONS | dataflow.HASHES | UPDATES | {"cumsum", "dot_general"}


def rank_forms(
    writes: Sequence[Write], needs_copy: bool, is_held: Callable[[Atom], bool], context: Context
) -> list[tuple[str, int, Estimate]]:
    """An estimate for each form of the whole chain. Best first."""
    first, last, length = writes[0].update, writes[-1].update, len(writes)
    is_read = any(eqn.primitive.name in dataflow.FUSIBLE for eqn in context.consumers(last.result))
    is_fused = is_read and not context.is_output(last.result)
    # XLA repeats an update within its readers, and so must copy the carry that it overwrites.
    is_copied = needs_copy or (is_read and dataflow.carry_number(first.operand, context) is not None)
    before, copied = (_LAUNCH + _pass(first)) * is_copied, 0
    for write in writes:
        update, work = write.update, dataflow.expression(write.update.values, write.update.operand, context)
        # It copies out what an in-place write reads from elsewhere in its own operand.
        shifted = [bytes_in(eqn.outvars[0]) for eqn in work.self_reads if regions.box_read(eqn) != write.box]
        before += _in_place(update) + sum(_LAUNCH + 2 * _BYTE * size for size in shifted)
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
    extra = bytes_in(first.operand) - copied - _SPARE_BYTES if copied and not needs_copy else 0
    return [
        (form, length, Estimate(before, _LAUNCH + passes[form] * _pass(first), extra_bytes=extra))
        for form in sorted(passes, key=passes.__getitem__)
    ]


def masking(updates: Sequence[Update]) -> Estimate:
    """A copy and a select, against a kernel that computes the masked indices."""
    writing = sum(map(_in_place, updates))
    return Estimate(writing + 2.5 * _pass(updates[0]), writing + _LAUNCH)


def undoing(updates: Sequence[Update], copies: int) -> Estimate:
    """A copy and a select, against saving and restoring the windows, and the copies that remain."""
    writing, one_pass = sum(map(_in_place, updates)), _pass(updates[0])
    return Estimate(writing + 2.5 * one_pass, 3 * writing + (0.5 + 1.5 * copies) * one_pass)


def accumulation(updates: Sequence[Update], tests_factor: bool) -> Estimate:
    """Filling with zeros and adding are two passes. At worst, one copy takes their place."""
    writing, one_pass = sum(map(_in_place, updates)), _pass(updates[0])
    after = writing + one_pass + _LAUNCH + 5 * _QUESTION * tests_factor
    return Estimate(writing + 2 * one_pass + _LAUNCH, after)


def summing(update: Update) -> Estimate:
    return Estimate(_pass(update), _in_place(update) + _LAUNCH)


def one_hot(update: Update, needs_copy: bool, context: Context) -> Estimate:
    """A scatter fuses with nothing after it, and a select does. On large arrays that was no steady gain."""
    fusions = needs_copy + dataflow.is_fused_into_reader(update.result, context)
    before = _in_place(update) + fusions * (_LAUNCH + _pass(update))
    after = _LAUNCH + update.turns * _pass(update)
    return Estimate(before, after if update.turns <= 2 and _pass(update) < 2 * _LAUNCH else math.inf)


def ordering(update: Update, reads: Sequence[JaxprEqn], context: Context) -> Estimate:
    """A kernel for each read, in place of a copy. Outside a loop, XLA rather fuses the update."""
    in_loop = context.caller is not None and context.caller.primitive.name in LOOPS
    held = sum(_LAUNCH + 2 * _BYTE * bytes_in(eqn.outvars[0]) for eqn in reads)
    return Estimate(_pass(update) * in_loop, _LAUNCH + held)


def unrolled_steps(scan: JaxprEqn) -> int:
    """How many steps of a ``scan`` to take in one trip. Each of them is compiled."""
    work, length = _work(scan.params["jaxpr"]), scan.params["length"]
    if scan.effects or scan.params["unroll"] != 1 or not isinstance(length, int) or work.time == math.inf:
        return 1
    most = min(_MAX_STEPS, length // 2, _UNROLLED_EQUATIONS // max(1, work.equations))
    most = min(most, max(2, _UNROLLED_KERNELS // max(1, work.kernels)))
    # A stencil ends a trip in the buffer where it began, and steps that are left over are compiled again.
    period = dataflow.buffers_in_turn(dataflow.carries(scan))
    choices = [steps for steps in range(most, most // 2, -1) if steps % period == 0] or [1]
    return next((steps for steps in choices if length % steps == 0), choices[0])


def unrolling(scan: JaxprEqn, steps: int, stencils: Sequence[Atom]) -> Estimate:
    """The steps of a trip share its start, its counter, its slices, and the copy back of each stencil."""
    body, (consts, carried) = scan.params["jaxpr"], _compat.scan_arity(scan)
    rows = [*body.jaxpr.invars[consts + carried :], *body.jaxpr.outvars[carried:]]
    shared = _TRIP + _LAUNCH * len(rows)
    copies, step = sum(2 * _BYTE * bytes_in(stencil) for stencil in stencils), _work(body).time
    extra = (steps - 1) * sum(map(bytes_in, rows)) - _SPARE_BYTES
    return Estimate(step + shared + copies, step + shared / steps, extra_bytes=extra)


def speculation(loop: JaxprEqn, selected: Sequence[Atom]) -> tuple[int, Estimate]:
    """How many steps a ``while`` takes before the host asks whether it has ended, and what that saves."""
    cond, body = (_work(part.jaxpr) for part in bodies(loop))
    step = cond.time + body.time + sum(3 * _BYTE * bytes_in(carry) for carry in selected)
    # The steps that it may take in vain cost no more than one question.
    steps = min(_MAX_STEPS // 2, 1 + int(_QUESTION / (step + 1)), _UNROLLED_EQUATIONS // (1 + body.equations))
    return steps, Estimate(_QUESTION + body.time, _QUESTION / max(1, steps) + step)


def holds_stacked_results(scan: JaxprEqn) -> bool:
    """Fused into a later step, a result that reads a large carry would keep it alive."""
    return any(bytes_in(carry) >= _HELD_BYTES for carry in dataflow.first_carries(scan))


class _Work(NamedTuple):
    time: float
    kernels: int
    equations: int


@_compat.weakref_lru_cache
def _work(jaxpr: ClosedJaxpr) -> _Work:
    """About what a jaxpr takes: for ever, if it has a branch, a loop or a call of a library."""
    context, parts = Context(jaxpr), [_Work(0.0, 0, 0)]
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        is_light = name in _FREE or dataflow.is_fused_away(eqn, context)
        if name in CALLS:
            parts.append(_work(bodies(eqn)[0].jaxpr))
        elif not (is_light or name in _PRICED) or not all(map(has_static_shape, (*eqn.invars, *eqn.outvars))):
            parts.append(_Work(math.inf, 1, 1))
        elif is_light:
            parts.append(_Work(0.0, 0, 1))
        else:
            parts.append(_Work(_kernel(eqn), 1, _HASH_EQUATIONS if name in dataflow.HASHES else 1))
    return _Work(*map(sum, zip(*parts, strict=True)))


def _kernel(eqn: JaxprEqn) -> float:
    if update := Update.of(eqn):
        return _in_place(update)
    if eqn.primitive.name == "dot_general":
        return _LAUNCH + _TERM * dataflow.touched(eqn) + _BYTE * sum(map(bytes_in, eqn.invars))
    return _LAUNCH + 8 * _BYTE * dataflow.touched(eqn)


def lost_graph(context: Context) -> float:
    """What it may cost to take kernels out of a short body that will not be unrolled."""
    loop = context.caller
    if loop is None or (loop.primitive.name == "scan" and unrolled_steps(loop) > 1):
        return 0.0
    return 1.5 * _TRIP * (_work(context.jaxpr).kernels < 3 * _GRAPH_KERNELS)


def _in_place(update: Update) -> float:
    payload, run = bytes_in(update.values), max(1, run_bytes(update))
    touched = min(payload * max(1.0, _SECTOR / run), bytes_in(update.operand))
    return (
        _LAUNCH
        + 2 * _BYTE * touched
        + _SCATTERED * size_of(update.values) * (update.count > 1) / min(run / 4, 8)
    )


def _pass(update: Update) -> float:
    return 2 * _BYTE * bytes_in(update.operand)
