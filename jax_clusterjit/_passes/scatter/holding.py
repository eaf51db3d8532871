"""Keeps a value in memory where XLA, by fusing it, would repeat work or copy an array."""

from jax.extend.core import JaxprEqn

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import LOOPS
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import buffers, cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence, fenced, unchanged
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import UPDATES, Update


def hold_values(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """Values that read their own operand in several places are computed before the write starts."""
    work = dataflow.expression(update.values, update.operand, context)
    if update.count > 1 or len(work.self_reads) < 2:
        return None
    # XLA computes what has other uses in a kernel of its own, with no copies.
    if not any(buffers.flows_only_into(read, update.eqn, context) for read in work.self_reads[1:]):
        return None
    if not judge.accepts("hold_values", [update], cost.holding.of_values(update, work, context), context):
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
    if not judge.accepts("hold_result", [update], cost.holding.of_result(update), context):
        return None
    return fenced(unchanged(update.eqn))


def hold_sine(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """XLA takes a sine for cheap and repeats it in each update that needs it, but calls the C library."""
    if eqn.primitive.name not in ("sin", "cos") or not is_plain_array(eqn.outvars[0].aval):
        return None
    estimate = cost.holding.of_sine(eqn.outvars[0], dataflow.kernel_count(eqn.outvars[0], context))
    if not (
        context.depends_on_inputs(eqn.outvars[0])
        and judge.accepts_routine("hold_sine", eqn, estimate, context)
    ):
        return None
    return fenced(unchanged(eqn))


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
        if judge.would_accept([carry], cost.holding.of_reads(carry, reads, context), context):
            judge.record("hold_reads", reads[0])
            held = filter(None, [*reads, context.producer(carry)])  # Or XLA repeats an update in its reads.
            plan.update({eqn.outvars[0]: fenced(unchanged(eqn)) for eqn in held})
    return plan
