"""Building and taking apart jaxprs and their equations."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jax_clusterjit._compat.arrays import SingleDeviceSharding
from jax_clusterjit._compat.private import (
    JAX_VERSION,
    AbstractRef,
    api_util,
    batching,
    core,
    loops,
    lu,
    pe,
    pjit,
    pxla,
    util,
)
from jax_clusterjit._compat.settings import neutral_tracing

Atom = Var | Literal
WrappedFun = lu.WrappedFun
UnspecifiedValue = pjit.UnspecifiedValue
# Types whose ``repr`` tells any two unequal values apart.
SPELLED_BY_REPR = (
    jax.Device,
    pjit.UnspecifiedValue,
    jax.sharding.AbstractMesh,
    jax.sharding.PartitionSpec,
    SingleDeviceSharding,
)


def close(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """The closed form of a jaxpr found in an equation. From JAX 0.11 the two are one class."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def consts_of(closed: ClosedJaxpr) -> dict[Var, Any]:
    """A new dictionary of the constants, as `build_jaxpr` takes them."""
    return dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))


def build_jaxpr(
    like: ClosedJaxpr,
    consts: dict[Var, Any],
    invars: Sequence[Var],
    eqns: Sequence[JaxprEqn],
    outvars: Sequence[Atom],
) -> ClosedJaxpr:
    """A jaxpr from its parts, with the debug information of ``like`` as far as that still fits."""
    debug_info = like.jaxpr.debug_info
    if (len(invars), len(outvars)) != (len(like.jaxpr.invars), len(like.jaxpr.outvars)):
        debug_info = debug_info.with_unknown_names()
    constvars, values = list(consts), list(consts.values())
    effects = pe.make_jaxpr_effects(constvars, invars, outvars, eqns)
    parts: Any = (constvars, invars, outvars, eqns, effects, debug_info, like.jaxpr.is_high)
    if JAX_VERSION < (0, 11):
        return ClosedJaxpr(Jaxpr(*parts), values)
    return Jaxpr(*parts, consts=values)


def edit(closed: ClosedJaxpr, **parts: Any) -> ClosedJaxpr:
    """``closed`` with other ``consts``, ``invars``, ``eqns`` or ``outvars``."""
    jaxpr = closed.jaxpr
    own = {"consts": consts_of(closed), "invars": jaxpr.invars, "eqns": jaxpr.eqns, "outvars": jaxpr.outvars}
    return build_jaxpr(closed, **own | parts)


def consts_as_inputs(closed: ClosedJaxpr, chosen: Collection[Var]) -> ClosedJaxpr:
    """``closed`` with these of its constants as leading inputs."""
    others = {var: value for var, value in consts_of(closed).items() if var not in chosen}
    return edit(closed, consts=others, invars=[*chosen, *closed.jaxpr.invars])


def rebind(eqn: JaxprEqn, invars: Sequence[Atom], **changes: Any) -> JaxprEqn:
    """``eqn`` on other operands. An effect on a ref names its operand, so it moves too."""
    effects = eqn.effects
    if effects:
        moved = {old: new for old, new in zip(eqn.invars, invars, strict=True) if isinstance(old, Var)}
        effects = {e.replace(moved[e.input]) if hasattr(e, "input") else e for e in effects}  # pyright: ignore[reportAttributeAccessIssue]
    return eqn.replace(invars=list(invars), effects=effects, **changes)


def index_literal(value: int, beside: Any) -> Literal:
    """An operand for a new equation, on the mesh of the array ``beside``."""
    sharding = jax.NamedSharding(beside.aval.sharding.mesh, jax.P())
    return Literal(np.int32(value), core.ShapedArray((), np.dtype(np.int32), sharding=sharding))


def trace_to_jaxpr(fun: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> ClosedJaxpr:
    """Traces a function of flat arguments and results, with no cache and no checks of its own."""
    debug_info = api_util.debug_info("clusterjit", fun, (), {}, signature=None).with_unknown_names()
    wrapped = lu.wrap_init(fun, debug_info=debug_info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(map(_on_current_mesh, avals)))
    return ClosedJaxpr(jaxpr, consts)


def on_one_mesh(closed: ClosedJaxpr) -> ClosedJaxpr:
    """``closed`` with its values typed as `trace_to_jaxpr` types them, so that new equations fit in."""
    jaxpr = closed.jaxpr
    if not jaxpr.eqns:
        return closed
    with jaxpr.eqns[0].ctx.manager, neutral_tracing(closed.in_avals):
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return closed
        retype = functools.cache(lambda var: type(var)(_on_current_mesh(var.aval)))

        def typed(atoms: Sequence[Any]) -> list[Any]:
            return [
                Literal(atom.val, _on_current_mesh(atom.aval)) if isinstance(atom, Literal) else retype(atom)
                for atom in atoms
            ]

        eqns = [rebind(eqn, typed(eqn.invars), outvars=typed(eqn.outvars)) for eqn in jaxpr.eqns]
        consts = dict(zip(typed(jaxpr.constvars), closed.consts, strict=True))
        return build_jaxpr(closed, consts, typed(jaxpr.invars), eqns, typed(jaxpr.outvars))


def _on_current_mesh(aval: Any) -> Any:
    """An array from outside an explicit mesh has none, and some primitives do not join it to one that has."""
    mesh = jax.sharding.get_abstract_mesh()
    if (
        isinstance(aval, core.ShapedArray)
        and aval.sharding.mesh.empty
        and mesh.explicit_axes
        and not mesh.manual_axes
    ):
        return aval.update(sharding=jax.NamedSharding(mesh, aval.sharding.spec))
    return aval


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a ``scan``'s operands are constants, and how many are carried."""
    if JAX_VERSION < (0, 11):
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def more_scan_constants(eqn: JaxprEqn, count: int) -> dict[str, Any]:
    """The parameters that change when a ``scan`` takes ``count`` more constants first."""
    if JAX_VERSION < (0, 11):
        return {"num_consts": eqn.params["num_consts"] + count}
    flattree = loops.ft
    consts, carry, xs = eqn.params["ft_in"].unpack()
    return {"ft_in": flattree.pack(((flattree.nones(count), consts), carry, xs))}


def is_plain_jit(eqn: JaxprEqn) -> bool:
    """Whether a ``jit`` equation is only a call: it asks for no sharding, layout or late inlining."""
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return (
        all(isinstance(sharding, pjit.UnspecifiedValue) for sharding in shardings)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not getattr(params["inline"], "name", "").startswith("XLA")
    )


def call_equation(jaxpr: ClosedJaxpr, operands: Sequence[Any], like: JaxprEqn) -> JaxprEqn:
    """An equation that calls a jaxpr without effects."""
    outvars = [Var(aval) for aval in jaxpr.out_avals]
    params = {"call_jaxpr": jaxpr}
    return core.new_jaxpr_eqn(
        list(operands), outvars, core.closed_call_p, params, core.no_effects, like.source_info, like.ctx
    )


def expand_high_primitives(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """From JAX 0.12 functions such as ``searchsorted`` are one equation until they are lowered."""
    has_high_types = any(aval.is_high for aval in (*jaxpr.in_avals, *jaxpr.out_avals))
    return pe.lower_jaxpr2(jaxpr) if jaxpr.jaxpr.is_high and not has_high_types else jaxpr


def without_refs(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any], Sequence[int | None]]:
    """A pure jaxpr, the refs that it takes last, and for each output the input that it replaces, if any."""
    if jaxpr.jaxpr.is_high:
        jaxpr = pe.lower_jaxpr2(jaxpr)
    variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars)
    if any(isinstance(var.aval, AbstractRef) for var in variables):
        jaxpr, _, mutation = pxla._discharge_refs(jaxpr)
        return jaxpr, list(mutation.in_mut), mutation.out_mut
    if any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects):
        jaxpr = pxla._discharge_internal_refs(jaxpr)
    return jaxpr, [], [None] * len(jaxpr.out_avals)


def pruned(closed: ClosedJaxpr, used: Sequence[bool]) -> ClosedJaxpr:
    """``closed`` with only the ``used`` outputs and what they need, also within its loops."""
    opened = consts_as_inputs(closed, consts_of(closed))
    kept, _ = pe.dce_jaxpr(opened.jaxpr, used, instantiate=True)
    count = len(closed.consts)
    consts = dict(zip(kept.invars[:count], closed.consts, strict=True))
    return build_jaxpr(closed, consts, kept.invars[count:], kept.eqns, kept.outvars)


def derivative_rule(rule: lu.WrappedFun) -> tuple[Callable[..., Any], list[Any]]:
    """The function and the non-differentiable arguments behind a rule of ``custom_jvp`` or ``custom_vjp``."""
    # Batching hides the rule in a closure, and tracing in a memoised thunk, two closures deep.
    if getattr(rule.f, "__module__", None) in (pe.__name__, batching.__name__):
        outer = captured(rule.f)
        for value in (*outer, *(value for thunk in outer for value in captured(thunk))):
            if isinstance(value, lu.WrappedFun) and value.debug_info.traced_for == rule.debug_info.traced_for:
                return derivative_rule(value)
    groups = [group for _, args in rule.transforms for group in args if isinstance(group, tuple)]
    return rule.f, [arg.val for group in groups for arg in group if isinstance(arg, util.Unhashable)]


def captured(function: Any) -> list[Any]:
    """The values that a function closes over."""
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The variable was never assigned.
            values.append(cell.cell_contents)
    return values
