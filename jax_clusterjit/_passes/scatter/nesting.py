"""An update of one layer of an array goes straight into the array, and the layer is not written back.

The cache of a decoder is updated so, in a Python loop over its layers or in a ``scan``.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.retracing import split
from jax_clusterjit._passes.scatter import cost, dataflow, indices, masking, regions
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import ANY_INDICES, UPDATES, Update, has_static_shape, shape_of


def scan_in_place(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A ``scan`` that stacks an update of each element of a sequence carries that sequence instead."""
    if eqn.primitive.name != "scan" or eqn.effects or not all(map(has_static_shape, eqn.invars)):
        return None
    if not isinstance(eqn.params["length"], int) or eqn.params["length"] < 2:
        return None
    body, (consts, carried) = Context(eqn.params["jaxpr"], context, eqn), _compat.scan_arity(eqn)
    sources: dict[int, int] = {}
    for number, result in enumerate(body.jaxpr.jaxpr.outvars[carried:]):
        element = dataflow.strip(result, UPDATES, body)
        updates, place = masking.updates_between(element, result, body), body.input_number(element)
        if (
            not updates
            or place is None
            or (source := place - consts - carried) < 0
            or source in sources.values()
        ):
            continue
        if judge.would_accept([eqn.invars[place]], cost.updates.nesting(updates), body):
            sources[number] = source
    if not sources:
        return None
    judge.record("scan_in_place", eqn)
    return Replacement(functools.partial(_carrying, eqn, sources), eqn.invars)


def _carrying(scan: JaxprEqn, sources: dict[int, int], *operands: Any) -> list[Any]:
    consts, first, sequences = split(operands, *_compat.scan_arity(scan))

    def step(state: Any, given: Any) -> Any:
        (carry, wholes), (trip, elements) = state, given
        for number, source in sources.items():
            elements[source] = lax.squeeze(
                lax.dynamic_slice_in_dim(wholes[number], trip, 1, allow_negative_indices=False), [0]
            )
        inputs = [*consts, *carry, *(elements[source] for source in sorted(elements))]
        carry, results = split(jaxpr_as_fun(scan.params["jaxpr"])(*inputs), len(first))
        wholes = {
            number: lax.dynamic_update_slice_in_dim(
                whole, lax.expand_dims(results[number], [0]), trip, 0, allow_negative_indices=False
            )
            for number, whole in wholes.items()
        }
        return (carry, wholes), {
            number: result for number, result in enumerate(results) if number not in wholes
        }

    others = {source: sequence for source, sequence in enumerate(sequences) if source not in sources.values()}
    (last, wholes), stacks = lax.scan(
        step,
        (first, {number: sequences[source] for number, source in sources.items()}),
        (lax.iota(np.int32, scan.params["length"]), others),
        reverse=scan.params["reverse"],
        unroll=scan.params["unroll"],
    )
    return [*last, *(stack for _, stack in sorted((stacks | wholes).items()))]


def plan_layers(context: Context, judge: Judge) -> Plan:
    """``x.at[i].set(x[i].at[j].add(v))`` is ``x.at[i, j].add(v)``. The new layer is then read from that."""
    plan: Plan = {}
    for outer in judge.updates(context):
        new = dataflow.strip(outer.values, dataflow.RESHAPES, context)
        layer = dataflow.strip(new, UPDATES, context)
        updates = masking.updates_between(layer, new, context)[::-1]
        if not (updates and (corner := _place(outer, layer, new, context))) or new in plan:
            continue
        atom = outer.values
        while atom is not new and context.is_used_once(atom) and (reshape := context.producer(atom)):
            atom = reshape.invars[0]
        is_read = not context.is_used_once(atom)
        # If the write were skipped, the array would not hold the new layer.
        if is_read and not (outer.clips or regions.locate(outer, context)):
            continue
        if judge.accepts("write_through_layer", [outer], cost.updates.nesting(updates), context):
            atoms = [*corner, *(atom for update in updates for atom in update.operands[1:])]
            compute = functools.partial(_write_through, outer, updates)
            plan[new] = Replacement(compute, [outer.operand, *atoms], outer.eqn.outvars)
    return plan


def _write_through(outer: Update, updates: list[Update], array: Array, *operands: Array) -> list[Array]:
    """The new layer, and the new array."""
    remaining, depth = iter(operands), array.ndim - len(updates[0].shape)
    given = [next(remaining) for _ in range(depth)]
    corner = [
        jnp.clip(x, 0, min(size - 1, jnp.iinfo(x.dtype).max))
        for x, size in zip(given, array.shape, strict=False)
    ]
    lands = outer.clips | jnp.all(jnp.stack(list(map(lax.eq, corner, given))))
    corner = [index.astype(np.int32) for index in corner]

    def shifted(axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(depth + axis for axis in axes)

    for update in updates:
        values, *index_arrays = (next(remaining) for _ in update.operands[1:])
        starts, written = update.starts(index_arrays)
        places = jnp.stack([jnp.where(lands & written, x, -1) for x in (*corner, *starts.values())], -1)
        dnums = update.dnums._replace(
            inserted_window_dims=(*range(depth), *shifted(update.dnums.inserted_window_dims)),
            scatter_dims_to_operand_dims=(*range(depth), *shifted(update.indexed_axes)),
            operand_batching_dims=shifted(update.dnums.operand_batching_dims),
        )
        if update.is_scatter:
            array = update.apply(array, values, places, dimension_numbers=dnums, **ANY_INDICES)
        else:
            array = lax.scatter(array, places, values, dnums, mode="drop")
    array, starts = fence(array), [*corner, *[np.int32(0)] * len(updates[0].shape)]
    layer = lax.dynamic_slice(array, starts, outer.window, allow_negative_indices=False)
    return [layer.reshape(updates[0].shape), array]


def _place(outer: Update, layer: Atom, new: Atom, context: Context) -> Sequence[Atom]:
    """The indices along the leading axes at which ``layer`` was read, if ``outer`` puts ``new`` there."""
    depth, source = len(outer.shape) - len(shape_of(layer)), dataflow.unbroadcast(layer, context)[0]
    read = context.producer(source)
    if not (read and outer.is_set and depth > 0 and outer.window == (1,) * depth + shape_of(layer)):
        return ()
    if len(outer.moving_axes) < depth or max(outer.shape) >= 2**31:
        return ()
    # A scatter skips the whole layer if it is moved along another axis.
    if not (outer.clips or len(outer.indexed_axes) == depth):
        return ()
    is_same = _is_reshaped(layer, source, context) and _is_reshaped(outer.values, new, context)
    if not (is_same and indices.reads_own_window(read, outer, context)):
        return ()
    fixed = [_compat.index_literal(start, source) for start in read.params.get("start_indices", ())]
    return (fixed or read.invars[1:])[:depth]


def _is_reshaped(atom: Atom, source: Atom, context: Context) -> bool:
    """Whether ``atom`` is ``source`` but for axes of size one."""
    origin, axes = dataflow.unbroadcast(atom, context)
    return (
        origin is source
        and dataflow.extents(atom) == dataflow.extents(source)
        and sorted(axes.values()) == [axes[a] for a in sorted(axes)]
    )
