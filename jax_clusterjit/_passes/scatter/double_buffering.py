"""A loop around a fused stencil takes two steps at a time, so that two buffers can take turns."""

from typing import Any

from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import bodies
from jax_clusterjit._ir.context import is_plain_array
from jax_clusterjit._passes.scatter import cost, dataflow
from jax_clusterjit._passes.scatter.fence import fence
from jax_clusterjit._passes.scatter.judge import Judge
from jax_clusterjit._passes.scatter.update import Update, size_of


def double_buffer(eqn: JaxprEqn, context: Context, judge: Judge) -> Replacement | None:
    """One step cannot overwrite the carry that it reads shifted, so XLA copies the result back."""
    if eqn.primitive.name != "scan" or eqn.params["unroll"] != 1 or eqn.effects:
        return None
    body, length = bodies(eqn)[0].jaxpr, eqn.params["length"]
    consts, carried = _compat.scan_arity(eqn)
    carries = list(zip(body.jaxpr.invars[consts : consts + carried], body.jaxpr.outvars, strict=False))
    # A scheme that hands one carry on to another, such as leapfrog, needs a third buffer.
    olds = {id(old) for old, _ in carries}
    steps = 3 if any(new is not old and id(new) in olds for old, new in carries) else 2
    # A step left over would cost a copy of whatever the loop slices or stacks.
    has_sequences = len(eqn.invars) > consts + carried or len(eqn.outvars) > carried
    if not isinstance(length, int) or length < 2 * steps or (length % steps and has_sequences):
        return None
    inside = Context(body, context, eqn)
    stencils = {old: stencil for old, new in carries if (stencil := _fused_stencil(old, new, inside, judge))}
    if not stencils or not judge.would_accept(
        list(stencils), cost.loops.double_buffering(stencils, body), inside
    ):
        return None
    judge.record("double_buffer", next(iter(stencils.values())))
    is_held = [n < carried and is_plain_array(v.aval) and size_of(v) > 1 for n, v in enumerate(eqn.outvars)]

    def step(*inputs: Any) -> list[Any]:
        return [fence(x) if held else x for x, held in zip(jaxpr_as_fun(body)(*inputs), is_held, strict=True)]

    def loop(*operands: Any) -> list[Any]:
        params = {**eqn.params, "jaxpr": _compat.trace_to_jaxpr(step, body.in_avals), "unroll": steps}
        return eqn.primitive.bind(*operands, **params)

    return Replacement(loop, eqn.invars)


def _fused_stencil(old: Atom, new: Atom, context: Context, judge: Judge) -> JaxprEqn | None:
    """The write that fills the buffer of ``new`` in one fused loop, from shifted reads of ``old``."""
    update = None
    while (eqn := context.producer(new)) and (Update.of(eqn) or eqn.primitive.name == "fence"):
        update, new = Update.of(eqn), eqn.invars[0]
    if update and update.count == 1 and dataflow.uniform_value(new, context) is not None:
        eqn, new = update.eqn, update.values  # XLA turns this one into a pad itself.
    elif not (eqn and judge.has_rewritten(eqn)):
        return None
    reads = dataflow.expression(new, old, context).self_reads
    is_shifted = sum(read.primitive.name not in dataflow.ELEMENTWISE for read in reads) > 1
    return eqn if is_shifted and is_plain_array(old.aval) else None
