"""Chooses the loops to run in blocks, and builds the loop over the blocks."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Var

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._ir.context import variables
from jax_clusterjit._ir.inspection import runs
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.lanes.block import Block
from jax_clusterjit._passes.scatter.lanes.region import Region, Step
from jax_clusterjit._passes.scatter.update import UPDATES, bytes_in, shape_of, size_of, zeros_like


def plan_blocks(context: Context, judge: Judge) -> Plan:
    """Takes each outermost loop that qualifies."""
    inside = context
    while inside.parent:
        if any(
            inside.caller is eqn for region, _ in _chosen(inside.parent, judge) for eqn, _ in region.steps
        ):
            return {}
        inside = inside.parent
    plan: Plan = {}
    for region, size in _chosen(context, judge):
        for loop in region.loops:
            judge.record("lanes_innermost", loop.eqn)
        plan[region.last.eqn.outvars[0]] = _in_blocks(region, size, context)
    return plan


def _chosen(context: Context, judge: Judge) -> list[tuple[Region, int]]:
    """Regions that share no equation, each with the size of its blocks."""

    def choose() -> list[tuple[Region, int]]:
        chosen, taken = [], set()
        for eqn in reversed(context.bodies):
            if eqn not in taken and (region := Region.around(eqn, context)):
                eqns = {step.eqn for step in region.steps}
                if taken.isdisjoint(eqns) and (size := _best_size(region, context, judge)):
                    chosen.append((region, size))
                    taken |= eqns
        return chosen

    return context.remember(_chosen, choose)


def _best_size(region: Region, context: Context, judge: Judge) -> int | None:
    last, lanes = region.last
    given = [var for var, axis in region.inputs if axis is not None]
    # XLA multiplies by the reciprocal of a constant, but would divide by a block of one.
    is_dividing = any(runs(eqn, frozenset({"div"})) for eqn, _ in region.steps)
    if is_dividing and any(dataflow.is_float_table(var, context) for var in given):
        return None
    made = [var for var in last.outvars if var in lanes and context.is_used(var)]
    # A loop could have overwritten these, but the last block reads some of their lanes again.
    firsts = {first for loop in region.loops for first in variables(dataflow.first_carries(loop.eqn))}
    kept = [
        var
        for var in given
        if var in firsts and context.is_used_once(var) and not judge.is_read_only(var, context)
    ]
    added = min(sum(map(bytes_in, kept)), sum(map(bytes_in, made)))
    saved = max(_saved_bytes(loop, [*given, *made], context) for loop in region.loops)
    crossing, work = [*given, *made], cost.lanes.work(region.steps, context)
    for size in (cost.lanes.block_size(region.count, most) for most in cost.lanes.BLOCK_SIZES):
        estimate = cost.lanes.blocks(work, sum(map(size_of, crossing)), region.count, size)
        in_block = 1.35 * (sum(map(bytes_in, crossing)) + saved) * size / region.count
        if judge.would_accept(crossing, estimate._replace(extra_bytes=added + in_block - saved), context):
            return size
    return None


def _saved_bytes(loop: Step, crossing: Sequence[Var], context: Context) -> int:
    """Of the arrays that are held whole while ``loop`` runs, but would be held a block at a time."""
    eqn, lanes = loop
    held = {*variables(eqn.invars), *eqn.outvars} - {*variables(dataflow.first_carries(eqn)), *crossing}
    held |= {var for var in eqn.outvars if _stored_order(var, context) != list(range(len(shape_of(var))))}
    inside = Context(bodies(eqn)[-1].jaxpr)
    results = [
        step.outvars[0]
        for step in inside.jaxpr.eqns
        if step.primitive.name not in UPDATES | LOOPS and not dataflow.is_fused_away(step, inside)
    ]
    temporaries = [bytes_in(var) for var in results if var in lanes and not inside.is_output(var)]
    return max(temporaries, default=0) + sum(bytes_in(var) for var in held if var in lanes)


def _in_blocks(region: Region, size: int, context: Context) -> Replacement:
    """The last block overlaps the one before it, if the lanes do not divide evenly."""
    last, lanes = region.last
    orders = {var: _stored_order(var, context) for var in last.outvars}

    def run(start: Array, operands: Sequence[Array]) -> list[Array]:
        known = {
            (var, axis): array if axis is None else _load(array, start, size, axis)
            for (var, axis), array in zip(region.inputs, operands, strict=True)
        }
        for eqn, own in region.steps:
            inputs = [
                atom.val if isinstance(atom, Literal) else known[atom, own.get(atom)] for atom in eqn.invars
            ]
            with _compat.in_place_of(eqn):
                results = Block(own, size).run(eqn, inputs)
            known |= {(var, own.get(var)): array for var, array in zip(eqn.outvars, results, strict=True)}
        return [known[var, lanes.get(var)] for var in last.outvars]

    def store(start: Array, var: Var, whole: Array, block: Array) -> Array:
        if var not in lanes:  # It is the same in every block.
            return lax.transpose(block, orders[var])
        block = _held(lax.transpose(jnp.moveaxis(block, -1, lanes[var]), orders[var]))
        axis = orders[var].index(lanes[var])
        return lax.dynamic_update_slice_in_dim(whole, block, start, axis, allow_negative_indices=False)

    def compute(*operands: Array) -> Array | list[Array]:
        def step(number: Array, wholes: list[Array]) -> list[Array]:
            start = jnp.minimum(number * size, region.count - size)
            return list(map(functools.partial(store, start), orders, wholes, run(start, operands)))

        empty = [zeros_like(var, order) for var, order in orders.items()]
        wholes = lax.fori_loop(0, math.ceil(region.count / size), step, empty)
        results = [
            lax.transpose(x, np.argsort(orders[var]).tolist()) for var, x in zip(orders, wholes, strict=True)
        ]
        return results if last.primitive.multiple_results else results[0]

    return Replacement(compute, [var for var, _ in region.inputs])


def _load(array: Array, start: Array, size: int, axis: int) -> Array:
    block = lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
    return _held(jnp.moveaxis(_held(block), axis, -1))


def _held(array: Array) -> Array:
    """A transpose that stands alone goes to a library, unless XLA makes one kernel of the loop around it."""
    return fence(array) if _compat.SPLITS_SMALL_LOOPS else array


def _stored_order(result: Var, context: Context) -> list[int]:
    """That in which its one reader wants it, as ``vmap`` does the sequences of a ``scan``."""
    readers = context.consumers(result)
    if context.is_used_once(result) and readers and readers[0].primitive.name == "transpose":
        return list(readers[0].params["permutation"])
    return list(range(len(shape_of(result))))
