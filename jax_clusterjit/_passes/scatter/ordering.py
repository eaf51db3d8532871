"""Puts the reads of an array before the update that overwrites it, so that XLA need not copy it.

XLA fuses a read into whatever uses it. If that runs after the update, the old array must survive.
"""

import collections
import heapq
import itertools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import is_plain_array, variables
from jax_clusterjit._ir.retracing import bind, split
from jax_clusterjit._passes.scatter import buffers, cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence_p, fenced, unchanged
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import Update

_FUSED_READS = dataflow.READS | dataflow.REDUCTIONS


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
        return bool(buffers.overwritten(eqns[position])), position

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
        overwritten.update(map(id, variables(buffers.overwritten(eqn))))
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
        lasting = [eqn for eqn in readers if not buffers.flows_only_into(eqn, update.eqn, context)]
        escaping = [*dict.fromkeys(e for eqn in lasting for e in buffers.escaping(eqn, update.eqn, context))]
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
            plan[update.result] = _after(escaping, update.eqn, range(count), context)
    for var, eqn in held.items():
        plan[var] = fenced(plan.get(var) or unchanged(eqn))
    return plan


def plan_reads_before_loops(context: Context, judge: Judge) -> Plan:
    """The same for an inner loop or a branch that updates the array."""
    plan: Plan = {}
    for writer in context.bodies if cost.trips(context) > 1 else ():
        places = buffers.reused_operands(writer).values() if not writer.effects else ()
        awaited = {
            place: _reads_to_wait_for(writer, writer.invars[place], context, judge) for place in places
        }
        if reads := [eqn for eqns in awaited.values() for eqn in eqns]:
            judge.record("reads_before_write", writer)
            plan |= {
                eqn.outvars[0]: fenced(unchanged(eqn)) for eqn in reads if eqn.primitive.name in _FUSED_READS
            }
            plan[writer.outvars[0]] = _after(
                reads, writer, [place for place in places if awaited[place]], context
            )
    return plan


def _reads_to_wait_for(writer: JaxprEqn, array: Atom, context: Context, judge: Judge) -> list[JaxprEqn]:
    readers = [eqn for eqn in context.consumers(array) if eqn is not writer]
    is_worthwhile = (
        is_plain_array(array.aval)
        and not all(buffers.flows_only_into(eqn, writer, context) for eqn in readers)
        and context.consumers(array)[-1] is writer
        and judge.may_overwrite(array, writer, context)
        and all(dataflow.is_small_reader(eqn, array) for eqn in readers)
        and judge.would_accept([array], cost.updates.ordering(array, readers, context), context)
    )
    return readers if is_worthwhile else []


def _after(
    reads: Sequence[JaxprEqn], writer: JaxprEqn, places: Sequence[int], context: Context
) -> Replacement:
    """``writer``, whose operands at these ``places`` wait for ``reads``."""

    def compute(*operands: Array) -> Any:
        own, awaited = split(operands, len(writer.invars))
        waiting = fence_p.bind(*(own[place] for place in places), *awaited) if awaited else ()
        for place, operand in zip(places, waiting, strict=False):
            own[place] = operand
        results = bind(writer, *own)
        return results if writer.primitive.multiple_results else results[0]

    return Replacement(compute, [*writer.invars, *(_used_result(eqn, context) for eqn in reads)])


def _used_result(eqn: JaxprEqn, context: Context) -> Var:
    return next(filter(context.is_used, eqn.outvars), eqn.outvars[0])


def _has_later_reader(eqn: JaxprEqn, context: Context) -> bool:
    readers = context.consumers(eqn.invars[0])
    return bool(readers) and readers[-1] is not eqn
