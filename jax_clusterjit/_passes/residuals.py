"""Keeps constant indices in sight in a backward pass.

JAX computes them in the forward pass and hands them on like any residual: from one call to another under
an outer ``grad``, and from JAX 0.12 also as a sequence from one ``scan`` to another.

A recipe is a jaxpr without inputs. Its result, repeated along any further leading axes, is the residual.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_clusterjit import _compat
from jax_clusterjit._compat import Atom
from jax_clusterjit._ir import Context, Replacement
from jax_clusterjit._ir.bodies import substitute
from jax_clusterjit._ir.context import variables
from jax_clusterjit._passes.fragments import assemble

# An identity at the start of a backward call, which holds the recipe of an operand.
note_p = _compat.note_primitive("known_residual")

_MAX_EQUATIONS = 64


def notes(forward: ClosedJaxpr, outputs: Mapping[int, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The parameters of `note_p` for each operand that has a recipe. ``outputs`` says which result it is."""
    context = Context(forward)
    for operand, output in outputs.items():
        if recipe := _recipe(forward.jaxpr.outvars[output], context):
            yield operand, {"recipe": recipe}


def recompute(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """A residual with a recipe is made again where it is read."""
    if eqn.primitive is note_p:
        recipe = eqn.params["recipe"]
        return Replacement(recipe, []) if _is_whole(recipe, eqn.outvars[0]) else Replacement.by(*eqn.invars)
    if context.caller is None or not (known := context.remember(recompute, lambda: _known_inputs(context))):
        return None
    if not (recipes := {var: known[var] for var in variables(eqn.invars) if var in known}):
        return None
    steps = [step for recipe in recipes.values() for step in recipe.eqns]
    consts = {var: value for recipe in recipes.values() for var, value in _compat.consts_of(recipe).items()}
    operands = substitute(eqn.invars, {var: recipe.jaxpr.outvars[0] for var, recipe in recipes.items()})
    return assemble(context, [*steps, _compat.rebind(eqn, operands)], eqn.outvars, consts)


def _known_inputs(context: Context) -> dict[Var, ClosedJaxpr]:
    recipes = {var: _recipe(var, context) for var in context.jaxpr.jaxpr.invars}
    return {var: recipe for var, recipe in recipes.items() if recipe and _is_whole(recipe, var)}


def _is_whole(recipe: ClosedJaxpr, atom: Any) -> bool:
    return recipe.out_avals[0] == atom.aval


def _recipe(atom: Atom, context: Context) -> ClosedJaxpr | None:
    if not _compat.holds_indices(atom.aval):
        return None
    eqn, number = context.producer(atom), context.input_number(atom)
    if eqn and eqn.primitive is note_p:
        return eqn.params["recipe"]
    if eqn and eqn.primitive.name == "scan":
        body = context.remember(eqn, lambda: Context(eqn.params["jaxpr"]))
        output = eqn.outvars.index(atom)  # pyright: ignore[reportArgumentType]
        is_stacked = output >= _compat.scan_arity(eqn)[1]
        return _recipe(body.jaxpr.jaxpr.outvars[output], body) if is_stacked else None
    if number is None:
        return _steps_to(atom, context) if context.is_constant(atom) else None
    loop = context.caller
    if loop and context.parent and loop.primitive.name == "scan" and number >= sum(_compat.scan_arity(loop)):
        recipe: Any = _recipe(loop.invars[number], context.parent)
        return recipe if recipe and recipe.out_avals[0].ndim <= atom.aval.ndim else None  # pyright: ignore[reportAttributeAccessIssue]
    return None


def _steps_to(constant: Atom, context: Context) -> ClosedJaxpr | None:
    """The equations behind a constant, if they are cheap to repeat."""
    consts, pending = _compat.consts_of(context.jaxpr), variables([constant])
    eqns: set[JaxprEqn] = set()
    read = {}
    while pending:
        eqn = context.producer(var := pending.pop())
        if var in consts:
            read[var] = consts[var]
        elif not eqn or eqn.primitive.name.startswith(("scatter", "sort")) or len(eqns) > _MAX_EQUATIONS:
            return None
        elif eqn not in eqns:
            eqns.add(eqn)
            pending += variables(eqn.invars)
    return _compat.build_jaxpr(context.jaxpr, read, [], sorted(eqns, key=context.position), [constant])
