"""Inlining: a nested call becomes part of its caller. It discards custom derivatives."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_clusterjit import _compat
from jax_clusterjit._ir import Context, Replacement, Rule, rewrite
from jax_clusterjit._ir.bodies import CALLS, bodies
from jax_clusterjit._ir.context import is_plain_array


def inline_call(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A call is its body."""
    return Replacement(bodies(eqn)[0].jaxpr, eqn.invars) if is_plain_call(eqn) else None


def inline_definition(eqn: JaxprEqn, definition: Callable[..., Any], rule: Rule) -> Replacement | None:
    """A primitive is the function that it lowers as, to which ``rule`` is applied in turn."""

    def flat(*operands: Any) -> list[Any]:
        return jax.tree.leaves(definition(*operands, **eqn.params))

    given, wanted = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))
    if eqn.effects or eqn.ctx.xla_metadata or not all(map(is_plain_array, (*given, *wanted))):
        return None
    try:
        with eqn.ctx.manager, _compat.neutral_tracing([*given, *wanted]):
            body = _compat.trace_to_jaxpr(flat, given)
    except Exception:  # It may be in another platform's branch. If not, lowering raises this again.
        return None
    # Lowering does not check the one against the other.
    types: Any = body.out_avals, wanted
    actual, declared = ([aval.update(weak_type=False) for aval in avals] for avals in types)
    if body.effects or actual != declared:
        return None
    return Replacement(rewrite(_compat.expand_high_primitives(body), rule), eqn.invars)


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether ``eqn`` is a call that carries nothing that the compiler must see."""
    name = eqn.primitive.name
    if name not in CALLS or eqn.ctx.xla_metadata:
        return False
    # The barrier of a differentiated checkpoint is what keeps XLA from undoing it.
    if name == "remat2":
        return not (eqn.params["differentiated"] and eqn.params["prevent_cse"])
    return name != "jit" or _compat.is_plain_jit(eqn)
