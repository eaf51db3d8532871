"""A loop takes several steps in each trip."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._ir.driver import is_explicitly_sharded
from jax_clusterjit._ir.retracing import split
from jax_clusterjit._passes.scatter import cost, dataflow, masking
from jax_clusterjit._passes.scatter.fence import fence_p
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, bytes_in, dtype_of, has_static_shape, shape_of


def double_buffer(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """One step cannot overwrite the carry that it reads shifted, so XLA copies the result back."""
    if not (inside := _body_of("scan", eqn, context)):
        return None
    carries = dataflow.carries(eqn)
    steps = dataflow.buffers_in_turn(carries)
    stencils = {old: stencil for old, new in carries if (stencil := _fused_stencil(old, new, inside, judge))}
    if eqn.params["length"] < 2 * steps or not stencils:
        return None
    estimate = cost.loops.double_buffering(stencils, inside.jaxpr)
    if _compat.JAX_VERSION >= (0, 12):  # One step overwrites these in place, but two need a buffer between.
        others = [new for old, new in carries if old not in stencils and inside.producer(new)]
        followers = [
            new for new in others if any(dataflow.expression(new, old, inside).self_reads for old in stencils)
        ]
        estimate = estimate._replace(extra_bytes=sum(map(bytes_in, followers)))
    if not judge.would_accept(list(stencils), estimate, inside):
        return None
    judge.record("double_buffer", next(iter(stencils.values())))
    return _unrolled(eqn, steps, [[number] for number in _held_carries(eqn)])


def unroll_loop(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """The host starts each trip of a loop on a GPU, which takes longer than a few small kernels."""
    if not (inside := _body_of("scan", eqn, context)) or (steps := cost.gpu_loops.unrolled_steps(eqn)) < 2:
        return None
    carries = dataflow.carries(eqn)
    stencils = [old for old, new in carries if _fused_stencil(old, new, inside, judge)]
    if not judge.would_accept(eqn.invars, cost.gpu_loops.unrolling(eqn, steps, stencils), context):
        return None
    judge.record("unroll_loop", eqn)
    stacked = range(len(carries), len(eqn.outvars)) if cost.gpu_loops.holds_stacked_results(eqn) else ()
    return _unrolled(eqn, steps, [[*_held_carries(eqn), *stacked]])


def unroll_while(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """A step that keeps the old carry once the loop has ended may run any number of times."""
    if not (inside := _body_of("while", eqn, context)) or _is_counted(eqn, context):
        return None
    carries = dataflow.carries(eqn)
    selected = [new for old, new in carries if new is not old and not _is_only_updated(old, new, inside)]
    steps, estimate = cost.gpu_loops.speculation(eqn, selected)
    if steps < 2 or not judge.would_accept(eqn.invars, estimate, context):
        return None
    judge.record("unroll_loop", eqn)
    return masking.masked_while(eqn, steps, fence_p.bind)


def _is_counted(loop: JaxprEqn, context: Context) -> bool:
    """Whether XLA may work out the number of trips, and so never ask the device."""
    cond = bodies(loop)[0]
    inside = Context(cond.jaxpr, context, loop, cond.invariants)
    pairs = zip(cond.jaxpr.jaxpr.invars[len(cond.invariants) :], dataflow.first_carries(loop), strict=True)
    return all(
        jnp.issubdtype(dtype_of(var), jnp.integer) and not shape_of(var) and context.is_constant(first)
        for var, first in pairs
        if inside.is_used(var)
    ) and all(context.is_constant(atom) for atom in cond.invariants)


def _is_only_updated(old: Atom, new: Atom, context: Context) -> bool:
    """Whether `masking.mask_update` can make the choice between the two."""
    updates = masking.updates_between(old, new, context)
    return bool(updates) and all(context.is_used_once(update.result) for update in updates)


def _body_of(name: str, eqn: JaxprEqn, context: Context) -> Context | None:
    """That of a loop of this kind, if it is pure, of known size, and not yet unrolled."""
    if eqn.primitive.name != name or eqn.effects or eqn.params.get("unroll", 1) != 1:
        return None
    atoms = *eqn.invars, *eqn.outvars
    if not all(has_static_shape(atom) and not is_explicitly_sharded(atom.aval) for atom in atoms):
        return None
    if not isinstance(eqn.params.get("length", 0), int):
        return None
    return Context(bodies(eqn)[-1].jaxpr, context, eqn, bodies(eqn)[-1].invariants)


def _held_carries(scan: JaxprEqn) -> list[int]:
    """All but counters. Across steps XLA would compute an array many times, and regroup ``x * a * a``."""
    return [
        number
        for number, (old, new) in enumerate(dataflow.carries(scan))
        if new is not old and (shape_of(old) or not jnp.issubdtype(dtype_of(old), jnp.signedinteger))
    ]


def _unrolled(scan: JaxprEqn, steps: int, held: Sequence[Sequence[int]]) -> Replacement:
    """``scan`` with that many steps to a trip, and a fence after each step for each group of carries."""
    body, (consts, carried) = bodies(scan)[0].jaxpr, _compat.scan_arity(scan)

    def step(*inputs: Any) -> list[Any]:
        results = dict(enumerate(jaxpr_as_fun(body)(*inputs)))
        for group in filter(None, held):
            results.update(zip(group, fence_p.bind(*(results[number] for number in group)), strict=True))
        return list(results.values())

    def loop(*operands: Any) -> list[Any]:
        params = {**scan.params, "jaxpr": _compat.trace_to_jaxpr(step, body.in_avals), "unroll": steps}
        has_sequences = len(scan.invars) > consts + carried or len(scan.outvars) > carried
        if scan.params["length"] % steps and has_sequences:
            return _scan_in_runs(scan.replace(params=params), operands)
        return scan.primitive.bind(*operands, **params)

    return Replacement(loop, scan.invars)


def _scan_in_runs(scan: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """An unrolled ``scan``, for whose leftover steps JAX would copy every sequence."""
    consts, first, sequences = split(operands, *_compat.scan_arity(scan))
    length, steps = scan.params["length"], scan.params["unroll"]
    trips, rest = divmod(length, steps)

    def run(state: Any, done: Any, count: int, unroll: int) -> Any:
        carry, stacks = state
        start = length - done - count if scan.params["reverse"] else done
        inputs = [lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False) for x in sequences]
        params = {**scan.params, "length": count, "unroll": unroll}
        carry, outputs = split(scan.primitive.bind(*consts, *carry, *inputs, **params), len(first))
        stacks = stacks or [jnp.broadcast_to(rows[0], (length, *rows.shape[1:])) for rows in outputs]
        return carry, [
            lax.dynamic_update_slice_in_dim(stack, rows, start, 0, allow_negative_indices=False)
            for stack, rows in zip(stacks, outputs, strict=True)
        ]

    if rest == 1 and first:  # XLA drops a loop of one trip.
        first = fence_p.bind(*first)
    state = run((first, []), 0, rest, 1)
    last, stacks = lax.fori_loop(0, trips, lambda n, state: run(state, rest + n * steps, steps, steps), state)
    return [*last, *stacks]


def _fused_stencil(old: Atom, new: Atom, context: Context, judge: Judge) -> JaxprEqn | None:
    """The write that fills the buffer of ``new`` in one fused loop, from shifted reads of ``old``."""
    update = None
    while (eqn := context.producer(new)) and (Update.of(eqn) or eqn.primitive.name in dataflow.ALIASES):
        update, new = Update.of(eqn), eqn.invars[0]
    if update and update.count == 1 and dataflow.uniform_value(new, context) is not None:
        eqn, new = update.eqn, update.values  # XLA turns this one into a pad itself.
    elif not (eqn and judge.has_rewritten(eqn)):
        return None
    work = dataflow.expression(new, old, context)
    gathered = (read.invars[0] for read in work.eqns if read.primitive.name == "gather")
    rows = [dataflow.strip(array, dataflow.ALIASES, context) for array in gathered]
    slices = sum(read.primitive.name not in dataflow.ELEMENTWISE for read in work.self_reads)
    is_shifted = slices > 1 or any(array is old for array in rows)
    return eqn if is_shifted and is_plain_array(old.aval) else None
