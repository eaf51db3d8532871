"""Sets of floats that XLA cannot move without widening the whole array are done on their bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import LOOPS, bodies
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import UPDATES, Update


def set_bits(update: Update, context: Context, judge: Judge) -> Replacement | None:
    """A set only moves bits, so it commutes with a bitcast."""
    if not _is_widened_set(update) or not judge.accepts(
        "set_bits", [update], cost.updates.bits(update), context
    ):
        return None

    def compute(array: Array, values: Array, *index_arrays: Array) -> Array:
        return lax.bitcast_convert_type(
            update.apply(_bits(array), _bits(values), *index_arrays), update.dtype
        )

    return Replacement(compute, update.operands)


def carry_bits(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A loop carries the bits of a buffer that it only sets, so the bitcasts move out of the loop."""
    if eqn.primitive.name not in LOOPS:
        return None
    *_, body = parts = bodies(eqn)
    inside = Context(body.jaxpr, context, eqn, body.invariants)
    dtypes = {}
    for number, output in enumerate(body.jaxpr.jaxpr.outvars):
        update = Update.of(inside.producer(output))
        if not update or not _is_widened_set(update):
            continue
        is_buffer = dataflow.carry_number(dataflow.strip(output, UPDATES, inside), inside) == number
        if is_buffer and judge.would_accept(update.operands, cost.updates.bits(update), inside):
            dtypes[number] = update.dtype
    if not dtypes:
        return None

    def pack(values: Sequence[Any], first: int) -> list[Any]:
        return [_bits(value) if number in dtypes else value for number, value in enumerate(values, -first)]

    def unpack(values: Sequence[Any], first: int) -> list[Any]:
        pairs = enumerate(values, -first)
        return [lax.bitcast_convert_type(value, dtypes[n]) if n in dtypes else value for n, value in pairs]

    def retype(jaxpr: ClosedJaxpr, first: int) -> ClosedJaxpr:
        def run(*inputs: Any) -> list[Any]:
            outputs = jaxpr_as_fun(jaxpr)(*unpack(inputs, first))
            return pack(outputs, 0) if jaxpr is body.jaxpr else outputs

        avals: list[Any] = list(jaxpr.in_avals)
        for number, dtype in dtypes.items():
            avals[first + number] = avals[first + number].update(dtype=_unsigned(dtype), weak_type=False)
        return _compat.trace_to_jaxpr(run, avals)

    def loop(*operands: Any) -> list[Any]:
        jaxprs = {part.param: retype(part.jaxpr, len(part.invariants)) for part in parts}
        operands = tuple(pack(operands, sum(len(part.invariants) for part in parts)))
        return unpack(eqn.primitive.bind(*operands, **{**eqn.params, **jaxprs}), 0)

    return Replacement(loop, eqn.invars)


def cancel_bitcasts(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A bitcast back to the type that a value came from is that value."""
    inner = context.producer(eqn.invars[0]) if eqn.primitive.name == "bitcast_convert_type" else None
    if inner and inner.primitive is eqn.primitive and inner.invars[0].aval == eqn.outvars[0].aval:
        return Replacement.by(*inner.invars)
    return None


def _is_widened_set(update: Update) -> bool:
    return update.is_set and isinstance(update.dtype, np.dtype) and cost.updates.is_widened(update)


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _bits(array: Array) -> Array:
    return lax.bitcast_convert_type(array, _unsigned(array.dtype))
