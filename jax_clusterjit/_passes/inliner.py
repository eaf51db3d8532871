"""Inlining: a nested call becomes part of its caller. It discards custom derivatives."""

from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import CALLS, bodies


def inline_call(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A call is its body."""
    return Replacement(bodies(eqn)[0].jaxpr, eqn.invars) if is_plain_call(eqn) else None


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is a call that carries nothing that the compiler must see."""
    name = eqn.primitive.name
    if name not in CALLS or eqn.ctx.xla_metadata:
        return False
    # The barrier of a differentiated checkpoint is what keeps XLA from undoing it.
    if name == "remat2":
        return not (eqn.params["differentiated"] and eqn.params["prevent_cse"])
    return name != "jit" or _compat.is_plain_jit(eqn)
