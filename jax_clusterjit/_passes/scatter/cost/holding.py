"""Estimates for holding a value in memory, against what XLA does when it fuses it."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context
from jax_clusterjit._passes.scatter import dataflow, indices, regions
from jax_clusterjit._passes.scatter.cost.machine import (
    STREAM,
    WAKE_THREADS,
    Estimate,
    in_place,
    pass_time,
    trips,
)
from jax_clusterjit._passes.scatter.cost.updates import holding_reads, is_widened
from jax_clusterjit._passes.scatter.update import Update, bytes_in, size_of


def of_values(update: Update, work: dataflow.Expression, context: Context) -> Estimate:
    """Each shifted read of the operand is copied out, where the values could be once."""
    size, moved = size_of(update.values), STREAM * bytes_in(update.values)
    copies = len({regions.box_read(eqn) or id(eqn) for eqn in work.self_reads}) - 1
    if trips(context) == 1 or all(map(context.is_constant, update.index_atoms)):
        return Estimate(1.2 * moved * copies, 2 * moved + (WAKE_THREADS if size > 10_000 else 500.0))
    # One time level is made of another. The threads stay awake.
    copies += not any(indices.reads_own_window(read, update, context) for read in work.self_reads)
    each = in_place(update)
    return Estimate((copies + 1) * each, 2.2 * each + 200 + WAKE_THREADS / 4 * (size > 30_000))


def of_result(update: Update) -> Estimate:
    copy = pass_time(update) * (not is_widened(update))  # A widened array is copied all the same.
    return Estimate(in_place(update) + copy, in_place(update) + 5000)


def of_sine(result: Atom, kernels: int) -> Estimate:
    once = 2.0 * size_of(result)
    return Estimate(kernels * once, 1.3 * once + 2000, bytes_in(result))


def of_reads(carry: Atom, reads: Sequence[JaxprEqn], context: Context) -> Estimate:
    """A pass into a second buffer and a copy back, against a pass in place."""
    stream = STREAM * bytes_in(carry)
    # Before JAX 0.12, a pass that may keep an old element stores under a mask, which is slow.
    if _compat.JAX_VERSION < (0, 12) and any(
        _chooses_elements(eqn, context) for eqn in context.consumers(carry)
    ):
        return Estimate(2 * stream, 4 * stream)
    return Estimate(2 * stream, stream + holding_reads(reads, 120.0))


def _chooses_elements(eqn: JaxprEqn, context: Context) -> bool:
    """A choice between whole arrays becomes a branch around the loop."""
    if eqn.primitive.name == "select_n":
        return bool(dataflow.unbroadcast(eqn.invars[0], context)[1])
    return eqn.primitive.name in ("clamp", "max", "min")
