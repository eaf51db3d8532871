"""The gradient of a stencil pads one array in several ways, where one pad and its slices would do."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge, Plan
from jax_clusterjit._passes.scatter.update import shape_of


def plan_shared_pads(context: Context, judge: Judge) -> Plan:
    """``pad(x, (low, high))`` is a slice of any wider pad of ``x`` with the same value."""
    groups = collections.defaultdict(list)
    for eqn in context.jaxpr.eqns:
        if eqn.primitive.name == "pad" and _is_plain_pad(eqn):
            groups[eqn.invars[0], np.asarray(context.constant(eqn.invars[1])).tobytes()].append(eqn)
    plan: Plan = {}
    steps = [pads for pads in groups.values() if len(pads) > 1]
    for pads in steps:
        # XLA fuses pads into their sum. It holds each only if it repeats that sum in a next step's pads.
        are_held = len(steps) > 1 and dataflow.fuses_badly(
            pads[0].outvars[0], context, outputs_may_fuse=False
        )
        if not (are_held or cost.updates.are_slow_to_fuse([eqn.params["padding_config"] for eqn in pads])):
            continue
        configs = {eqn.params["padding_config"] for eqn in pads}
        widest = [tuple(map(max, zip(*axis, strict=True))) for axis in zip(*configs, strict=True)]
        # In a loop, the pad mostly takes the place of a copy of the carry.
        estimate = cost.updates.shared_pad(
            pads[0].invars[0], configs, widest, are_held or cost.trips(context) > 1
        )
        if judge.would_accept(pads[0].invars, estimate, context) and len(configs) > 1:
            for eqn in pads:
                judge.record("share_pads", eqn)
                plan[eqn.outvars[0]] = Replacement(functools.partial(_cut_from, widest, eqn), eqn.invars)
    return plan


def _is_plain_pad(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` only adds a border, of a known value, to an array of known shape."""
    array, value = eqn.invars
    if not (isinstance(array, Var) and isinstance(value, Literal)):
        return False
    if not (is_plain_array(array.aval) and is_plain_array(eqn.outvars[0].aval)):
        return False
    return all(
        low >= 0 and high >= 0 and not interior for low, high, interior in eqn.params["padding_config"]
    )


def _cut_from(widest: Sequence[Any], eqn: JaxprEqn, array: Array, value: Array) -> Array:
    """XLA merges the equal pads, and keeps the result in memory for its several readers."""
    starts = [wide[0] - own[0] for wide, own in zip(widest, eqn.params["padding_config"], strict=True)]
    limits = [start + size for start, size in zip(starts, shape_of(eqn.outvars[0]), strict=True)]
    return lax.slice(fence(lax.pad(array, value, widest)), starts, limits)
