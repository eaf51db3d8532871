"""Puts the reads of an array before the update that overwrites it, so that XLA need not copy it.

XLA fuses a read into whatever uses it. If that runs after the update, the old array must survive.
"""

import collections
import functools
import heapq
import itertools
from collections.abc import Sequence

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._ir.context import is_plain_array, variables
from jax_clusterjit._ir.retracing import bind, split
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence, fence_p, fenced, unchanged
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import UPDATES, Update

_FUSED_READS = dataflow.READS | dataflow.REDUCTIONS


def hold_values(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """Values that read their own operand in several places are computed before the write starts."""
    work = dataflow.expression(update.values, update.operand, context)
    if update.count > 1 or len(work.self_reads) < 2:
        return None
    # XLA computes what has other uses in a kernel of its own, with no copies.
    if not any(dataflow.flows_only_into(read, update.eqn, context) for read in work.self_reads[1:]):
        return None
    if not judge.accepts(
        "hold_values", [update], cost.updates.holding_values(update, work, context), context
    ):
        return None
    return Replacement(
        lambda array, values, *rest: update.apply(array, fence(values), *rest), update.operands
    )


def hold_result(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """XLA repeats an update within each of its readers, and so must copy the carry that it overwrites."""
    is_carried = dataflow.carry_number(update.operand, context) is not None and context.is_output(
        update.result
    )
    readers = [eqn for eqn in context.consumers(update.result) if eqn.primitive.name in dataflow.FUSIBLE]
    if update.count > 1 or not is_carried or not readers:
        return None
    if not judge.accepts("hold_result", [update], cost.updates.holding_result(update), context):
        return None
    return fenced(unchanged(update.eqn))


def hold_sine(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """XLA takes a sine for cheap and repeats it in each update that needs it, but calls the C library."""
    if eqn.primitive.name not in ("sin", "cos") or not is_plain_array(eqn.outvars[0].aval):
        return None
    estimate = cost.updates.holding_sine(eqn.outvars[0], dataflow.kernel_count(eqn.outvars[0], context))
    if not context.depends_on_inputs(eqn.outvars[0]) or not judge.would_accept(eqn.invars, estimate, context):
        return None
    judge.record("hold_sine", eqn)
    return fenced(unchanged(eqn))


def postpone_updates(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Reorders one jaxpr so that an update waits for the reads of its operand that do not need it."""
    if not _reads_after_a_write(closed.eqns):
        return closed
    context, eqns = Context(closed), closed.eqns
    index = {id(eqn): position for position, eqn in enumerate(eqns)}
    followers = [
        [index[id(reader)] for var in eqn.outvars for reader in context.consumers(var)] for eqn in eqns
    ]
    effectful = [position for position, eqn in enumerate(eqns) if eqn.effects]
    for earlier, later in itertools.pairwise(effectful):
        followers[earlier].append(later)
    waits = collections.Counter(itertools.chain.from_iterable(followers))

    def priority(position: int) -> tuple[bool, int]:
        return bool(dataflow.overwritten(eqns[position])), position

    ready = sorted(priority(position) for position in range(len(eqns)) if not waits[position])
    order = []
    while ready:
        _, position = heapq.heappop(ready)
        order.append(eqns[position])
        for follower in followers[position]:
            waits[follower] -= 1
            if not waits[follower]:
                heapq.heappush(ready, priority(follower))
    return _compat.edit(closed, eqns=order)


def _reads_after_a_write(eqns: Sequence[JaxprEqn]) -> bool:
    overwritten: set[int] = set()
    for eqn in eqns:
        if not overwritten.isdisjoint(map(id, eqn.invars)):
            return True
        overwritten.update(map(id, variables(dataflow.overwritten(eqn))))
    return False


def plan_reads_first(context: Context, judge: Judge) -> Plan:
    """Holds each small read in memory, and makes the update wait for it."""
    held: dict[Var, JaxprEqn] = {}
    plan: Plan = {}
    for update in judge.updates(context):
        readers = [eqn for eqn in context.consumers(update.operand) if eqn is not update.eqn]
        if not readers or context.is_output(update.operand) or _has_later_reader(update.eqn, context):
            continue
        producer = context.producer(update.operand)
        if producer is None and judge.needs_copy(update, context):
            continue
        lasting = [eqn for eqn in readers if not dataflow.flows_only_into(eqn, update.eqn, context)]
        escaping = [*dict.fromkeys(e for eqn in lasting for e in dataflow.escaping(eqn, update.eqn, context))]
        # XLA also fuses an update into a read of its result, and so keeps the array before it alive.
        is_rewritten = Update.of(producer) is not None and all(
            dataflow.is_small_reader(eqn, update.operand) for eqn in readers
        )
        if not (escaping or is_rewritten) or not all(
            dataflow.is_small_reader(eqn, update.operand) for eqn in escaping
        ):
            continue
        if judge.accepts(
            "reads_before_write", [update], judge.model.ordering(update.operand, escaping, context), context
        ):
            held.update({eqn.outvars[0]: eqn for eqn in escaping if eqn.primitive.name in _FUSED_READS})
            held.update({producer.outvars[0]: producer} if producer and is_rewritten else {})
            # Values that read the operand on their own must be computed first as well.
            count = 1 if judge.on_cpu and len(lasting) == len(readers) else len(update.operands)
            operands = [*update.operands, *(_used_result(eqn, context) for eqn in escaping)]
            plan[update.result] = Replacement(functools.partial(_update_after, update, count), operands)
    for writer in context.bodies if judge.on_cpu and cost.trips(context) > 1 else ():
        if reads := _reads_to_wait_for(writer, context, judge):
            judge.record("reads_before_write", writer)
            eqns = [eqn for eqns in reads.values() for eqn in eqns]
            held.update({eqn.outvars[0]: eqn for eqn in eqns if eqn.primitive.name in _FUSED_READS})
            operands = [*writer.invars, *(_used_result(eqn, context) for eqn in eqns)]
            plan[writer.outvars[0]] = Replacement(functools.partial(_run_after, writer, [*reads]), operands)
    for var, eqn in held.items():
        plan[var] = fenced(plan.get(var) or unchanged(eqn))
    return plan


def _reads_to_wait_for(writer: JaxprEqn, context: Context, judge: Judge) -> dict[int, list[JaxprEqn]]:
    """For each operand that a loop or a branch could then overwrite, its other readers."""
    found = {}
    for array in dataflow.overwritten(writer):
        readers = [eqn for eqn in context.consumers(array) if eqn is not writer]
        if (
            readers
            and is_plain_array(array.aval)
            and context.consumers(array)[-1] is writer
            and judge.may_overwrite(array, writer, context)
            and all(dataflow.is_small_reader(eqn, array) for eqn in readers)
            and not all(dataflow.flows_only_into(eqn, writer, context) for eqn in readers)
            and judge.would_accept([array], cost.updates.ordering(array, readers, context), context)
        ):
            found[writer.invars.index(array)] = readers
    return {} if writer.effects else found


def _run_after(writer: JaxprEqn, numbers: list[int], *operands: Array) -> list[Array]:
    own, reads = split(operands, len(writer.invars))
    waiting = dict(zip(numbers, fence_p.bind(*(own[number] for number in numbers), *reads), strict=False))
    return bind(writer, *(waiting.get(number, operand) for number, operand in enumerate(own)))


def plan_held_reads(context: Context, judge: Judge) -> Plan:
    """An elementwise pass can overwrite a carry only if it does not read a row or column of it as well."""
    plan: Plan = {}
    if context.caller is None or context.caller.primitive.name not in LOOPS:
        return plan
    for old, new in dataflow.carries(context.caller):
        if not is_plain_array(old.aval):
            continue
        updated = (
            eqn.outvars[0] for eqn in context.consumers(old) if Update.of(eqn) and eqn.invars[0] is old
        )
        carry = dataflow.last_updated(next(updated, old), context)
        reads = [eqn for eqn in context.consumers(carry) if eqn.primitive.name not in dataflow.ELEMENTWISE]
        if not reads or not all(
            eqn.primitive.name in dataflow.READS and dataflow.is_small_reader(eqn, carry) for eqn in reads
        ):
            continue
        if carry is not old and all(dataflow.ends_in_costly_step(eqn.outvars[0], context) for eqn in reads):
            continue
        new = dataflow.strip(new, UPDATES | {"fence"}, context)
        fused = {id(eqn) for eqn in dataflow.expression(new, carry, context).self_reads}
        if fused.isdisjoint(map(id, reads)) or fused.issubset(map(id, reads)):
            continue
        if judge.would_accept([carry], cost.updates.holding_reads(carry, reads, context), context):
            judge.record("hold_reads", reads[0])
            held = filter(None, [*reads, context.producer(carry)])  # Or XLA repeats an update in its reads.
            plan.update({eqn.outvars[0]: fenced(unchanged(eqn)) for eqn in held})
    return plan


def _update_after(update: Update, count: int, *operands: Array) -> Array:
    """``update``, whose first ``count`` operands wait for the reads that follow its own."""
    own, reads = split(operands, len(update.operands))
    own[:count] = fence_p.bind(*own[:count], *reads)[:count] if reads else own[:count]
    return update.apply(*own)


def _used_result(eqn: JaxprEqn, context: Context) -> Var:
    return next(filter(context.is_used, eqn.outvars), eqn.outvars[0])


def _has_later_reader(eqn: JaxprEqn, context: Context) -> bool:
    readers = context.consumers(eqn.invars[0])
    return bool(readers) and readers[-1] is not eqn
