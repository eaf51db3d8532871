"""Chains of writes at constant places, rewritten as a whole."""

import dataclasses
import functools
from collections.abc import Sequence

from jax import Array
from jax.extend.core import JaxprEqn, Var

from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._passes.scatter import cost, forms, regions
from jax_clusterjit._passes.scatter.fence import fenced, unchanged
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.regions import Box, Write

# How far back in a chain a read is traced. It keeps the pass linear in the chain's length.
_LOOK_BACK = 64


@dataclasses.dataclass
class _Chain:
    """Writes, each into the result of the one before, whose results are otherwise only sliced."""

    writes: list[Write]
    # For each write, how to make the slices of its operand without the writes before it.
    forwarded: list[Plan]


def plan_chains(context: Context, judge: Judge) -> Plan:
    """Builds the result of each chain, or of as much of its start as pays, in one expression."""
    plan: Plan = {}
    chains, model = _find_chains(context, judge), cost.chains if judge.on_cpu else cost.gpu
    should_hold = functools.partial(judge.should_hold, context=context)
    for chain in chains:
        updates = [write.update for write in chain.writes]
        needs_copy = judge.needs_copy(updates[0], context)
        # A padded mask shares its branch with the padded values. But XLA keeps one that is used
        # twice in memory, and does not vectorise one in a loop that runs in place.
        pad_masks = needs_copy and len(chains) == 1 and context.parent is None
        for form, length, estimate in model.rank_forms(chain.writes, needs_copy, should_hold, context):
            replacement = _build(form, chain.writes[:length], pad_masks, judge.on_cpu, context)
            result = updates[length - 1].result
            is_held = length < len(updates) or should_hold(result)
            if replacement and judge.accepts(f"writes_to_{form}", updates[:length], estimate, context):
                slow = cost.chains.unvectorised(form, chain.writes[:length], context) if judge.on_cpu else []
                for atom in slow:
                    if (producer := context.producer(atom)) and atom not in plan:
                        plan[atom] = fenced(unchanged(producer))
                plan[result] = fenced(replacement) if is_held else replacement
                for slices in chain.forwarded[:length]:
                    plan.update(slices)
                break
        for update in updates:
            judge.decline(update.eqn, "it is cheaper in place")
    return plan


def _build(
    form: str, writes: Sequence[Write], pad_masks: bool, on_cpu: bool, context: Context
) -> Replacement | None:
    if form == "gather":
        return forms.as_gather(writes, context)
    return (
        forms.as_concatenation(writes)
        if form == "concatenate"
        else forms.as_selects(writes, pad_masks, on_cpu)
    )


def _find_chains(context: Context, judge: Judge) -> list[_Chain]:
    chains: list[_Chain] = []
    ending_in: dict[Atom, _Chain] = {}
    for update in judge.updates(context):
        if not (write := regions.locate(update, context)):
            continue
        chain = ending_in.pop(update.operand, None) if isinstance(update.operand, Var) else None
        forwarded = chain and _forward_slices(chain.writes, update.eqn, context)
        if chain is None or forwarded is None:
            chains.append(chain := _Chain([], []))
        chain.writes.append(write)
        chain.forwarded.append(forwarded or {})
        ending_in[update.result] = chain
    return chains


def _forward_slices(writes: Sequence[Write], following: JaxprEqn, context: Context) -> Plan | None:
    """Replacements for all other readers of the last write's result, if each has one."""
    result = writes[-1].update.result
    if context.is_output(result) or sum(atom is result for atom in following.invars) > 1:
        return None
    forwarded = {}
    for reader in context.consumers(result):
        if reader is not following:
            box = regions.box_read(reader)
            if not (replacement := box and _trace_back(box, writes)):
                return None
            forwarded[reader.outvars[0]] = replacement
    return forwarded


def _trace_back(box: Box, writes: Sequence[Write]) -> Replacement | None:
    """The contents of ``box`` after ``writes``, if each of them fills all of it or none."""
    touching: list[tuple[Write, Box]] = []
    for write in reversed(writes[-_LOOK_BACK:]):
        if regions.are_disjoint(write.box, box):
            continue
        if (part := regions.relative_to(write.box, box)) is None or write.points is not None:
            return None
        touching.insert(0, (write, part))
        if write.update.is_set:
            break
    else:
        if len(writes) > _LOOK_BACK:
            return None

    def compute(array: Array, *all_values: Array) -> Array:
        array = regions.cut(array, box)
        for (write, part), values in zip(touching, all_values, strict=True):
            array = write.update.combine(array, regions.cut(write.arrange(values), part))
        return array

    return Replacement(compute, [writes[0].update.operand, *(write.update.values for write, _ in touching)])
