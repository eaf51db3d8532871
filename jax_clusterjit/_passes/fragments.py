"""Replacements that are put together without tracing, which would cost more than the pass saves."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement


def assemble(
    context: Context, eqns: Sequence[JaxprEqn], results: Sequence[Atom], consts: dict[Var, Any] | None = None
) -> Replacement:
    """``results`` after ``eqns``. Both may also read ``consts`` and earlier values of the context."""
    defined = {*(consts or ()), *(var for eqn in eqns for var in eqn.outvars)}
    read = [*(atom for eqn in eqns for atom in eqn.invars), *results]
    operands = list(dict.fromkeys(atom for atom in read if isinstance(atom, Var) and atom not in defined))
    # The driver puts the scopes of the replaced equation in front of these.
    unscoped = _compat.new_source_info().name_stack
    eqns = [eqn.replace(source_info=eqn.source_info.replace(name_stack=unscoped)) for eqn in eqns]
    return Replacement(_compat.build_jaxpr(context.jaxpr, consts or {}, operands, eqns, results), operands)


def reissue(context: Context, eqn: JaxprEqn, operands: Sequence[Atom], **params: Any) -> Replacement:
    """``eqn`` on other operands, with some parameters changed."""
    return assemble(context, [eqn.replace(invars=list(operands), params=eqn.params | params)], eqn.outvars)
