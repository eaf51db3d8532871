"""Chooses the loops to run in blocks, and builds the loop over the blocks."""

import functools
import heapq
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._ir.context import variables
from jax_clusterjit._passes.scatter import cost, dataflow, kernels
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.lanes import axes
from jax_clusterjit._passes.scatter.lanes.block import Block
from jax_clusterjit._passes.scatter.lanes.region import Region, Step
from jax_clusterjit._passes.scatter.update import UPDATES, bytes_in, dtype_of, shape_of, size_of

_MIN_LANES = 64
_TRIES = 4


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
        judge.record("lanes_innermost", region.loop.eqn)
        plan[region.loop.eqn.outvars[0]] = _in_blocks(region, size, context)
    return plan


def _chosen(context: Context, judge: Judge) -> list[tuple[Region, int]]:
    """Regions that share no equation, each with the size of its blocks."""

    def choose() -> list[tuple[Region, int]]:
        chosen, taken = [], set()
        for eqn in reversed(context.bodies):
            if eqn not in taken and (loop := _with_lanes(eqn)):
                region = Region.behind(loop, context)
                if size := _best_size(region, context, judge):
                    chosen.append((region, size))
                    taken.update(step.eqn for step in region.steps)
        return chosen

    return context.remember(_chosen, choose)


def _with_lanes(loop: JaxprEqn) -> Step | None:
    """Tries the longest axes of the results. The first of a sequence counts the trips."""
    if loop.primitive.name not in LOOPS or not kernels.is_supported(loop):
        return None
    carried = len(dataflow.first_carries(loop))
    counts = {
        (var, axis): count
        for number, var in enumerate(loop.outvars)
        for axis, count in enumerate(shape_of(var))
        if count >= _MIN_LANES and (axis or number < carried)
    }
    tried = (
        axes.follow(loop, {var: axis}) for var, axis in heapq.nlargest(_TRIES, counts, counts.__getitem__)
    )
    return next((Step(loop, lanes) for lanes in tried if lanes), None)


def _best_size(region: Region, context: Context, judge: Judge) -> int | None:
    loop, lanes = region.loop
    crossing = [var for var, axis in region.inputs if axis is not None]
    crossing += [var for var in loop.outvars if var in lanes and context.is_used(var)]
    work, saved = cost.lanes.work(region.steps, context), _saved_bytes(region, context)
    # The loop could have overwritten these, but the last block reads some of their lanes again.
    kept = [
        first
        for first, last in zip(dataflow.first_carries(loop), loop.outvars, strict=False)
        if first in crossing and last in crossing and context.is_used_once(first)
    ]
    added = sum(bytes_in(first) for first in kept if not judge.is_read_only(first, context)) - saved
    for size in (cost.lanes.block_size(region.count, most) for most in cost.lanes.BLOCK_SIZES):
        estimate = cost.lanes.blocks(work, sum(map(size_of, crossing)), region.count, size)
        in_block = (sum(map(bytes_in, crossing)) + saved) * size / region.count
        if judge.would_accept(loop.invars, estimate._replace(extra_bytes=added + 1.2 * in_block), context):
            return size
    return None


def _saved_bytes(region: Region, context: Context) -> int:
    """Of the arrays that only a block of is held: what the loop reads and drops, and the result of a step."""
    (loop, lanes), given = region.loop, {var for var, _ in region.inputs}
    carried = list(zip(dataflow.first_carries(loop), loop.outvars, strict=False))
    held = {var for var in variables(loop.invars) if var not in given}
    held -= {first for first, _ in carried if isinstance(first, Var)}
    held |= {last for _, last in carried if not context.is_used(last)}
    held |= {var for var in loop.outvars if _stored_order(var, context) != list(range(len(shape_of(var))))}
    inside = Context(bodies(loop)[-1].jaxpr)
    temporaries = [
        eqn.outvars[0]
        for eqn in inside.jaxpr.eqns
        if eqn.primitive.name not in UPDATES | LOOPS and not dataflow.is_fused_away(eqn, inside)
    ]
    largest = max(
        (bytes_in(var) for var in temporaries if var in lanes and not inside.is_output(var)), default=0
    )
    earlier = [
        sum(bytes_in(var) for var in {*variables(eqn.invars)} - given if var in own)
        for eqn, own in region.steps[:-1]
        if eqn.primitive.name in LOOPS
    ]
    return largest + max([sum(bytes_in(var) for var in held if var in lanes), *earlier])


def _in_blocks(region: Region, size: int, context: Context) -> Replacement:
    """The last block overlaps the one before it, if the lanes do not divide evenly."""
    loop, lanes = region.loop
    orders = {var: _stored_order(var, context) for var in loop.outvars}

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
        return [known[var, lanes.get(var)] for var in loop.outvars]

    def store(start: Array, var: Var, whole: Array, block: Array) -> Array:
        if var not in lanes:  # It is the same in every block.
            return lax.transpose(block, orders[var])
        block = _held(lax.transpose(jnp.moveaxis(block, -1, lanes[var]), orders[var]))
        axis = orders[var].index(lanes[var])
        return lax.dynamic_update_slice_in_dim(whole, block, start, axis, allow_negative_indices=False)

    def compute(*operands: Array) -> list[Array]:
        def step(wholes: list[Array], start: Array) -> tuple[list[Array], None]:
            return list(map(functools.partial(store, start), orders, wholes, run(start, operands))), None

        starts = np.minimum(np.arange(0, region.count, size, np.int32), region.count - size)
        wholes, _ = lax.scan(step, [_zeros(var, order) for var, order in orders.items()], starts)
        return [
            lax.transpose(x, np.argsort(order).tolist())
            for x, order in zip(wholes, orders.values(), strict=True)
        ]

    return Replacement(compute, [var for var, _ in region.inputs])


def _load(array: Array, start: Array, size: int, axis: int) -> Array:
    block = lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
    return _held(jnp.moveaxis(_held(block), axis, -1))


def _held(array: Array) -> Array:
    """A transpose that stands alone goes to a library, unless XLA makes one kernel of the loop around it."""
    return fence(array) if _compat.SPLITS_SMALL_LOOPS else array


def _zeros(like: Any, order: Sequence[int]) -> Array:
    zeros = jnp.zeros([shape_of(like)[axis] for axis in order], dtype_of(like))
    return _compat.match_type(zeros, like.aval)


def _stored_order(result: Var, context: Context) -> list[int]:
    """That in which its one reader wants it, as ``vmap`` does the sequences of a ``scan``."""
    readers = context.consumers(result)
    if context.is_used_once(result) and readers and readers[0].primitive.name == "transpose":
        return list(readers[0].params["permutation"])
    return list(range(len(shape_of(result))))
